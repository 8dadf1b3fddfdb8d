# shellcheck shell=bash
# Kernels and programs from other Debian suites. Each folder appears by one rename, whole.

fetched=${cache:?}/hosts

# In place of setup's two functions, these read only Debian's $suite, from the machine's mirror and
# on lists of their own, which are always fresh.
apt_for() {
    local arch=$1 program=$2 state=${scratch:?}/apt-${suite:?}-$1 mirror
    shift 2
    if [[ ! -d $state ]]; then
        read -r mirror _ < <(backports) || die "apt's lists name no Debian mirror"
        mkdir -p "$state"
        echo "deb $mirror $suite main" >"$state/sources.list"
    fi
    apt_in "$state" "$suite on $arch" "$program" -o Dir::State::Status=/dev/null \
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o APT::Architecture="$arch" -o APT::Architectures="$arch" -- "$@"
}
with_lists() { "$@"; }

# Unpacks sid's cloud kernel as $fetched/$1, which is distribution or distribution-arm64.
fetch_sid_kernel() {
    [[ -d $fetched/$1 ]] || suite=sid kernels=$fetched fetch_kernel "$1"
}

# Unpacks packages $3... of suite $2 as $fetched/$1, with all their libraries, the C library too.
fetch_programs() {
    local name=$1 suite=$2 libraries
    shift 2
    [[ -d $fetched/$name ]] && return
    mapfile -t libraries < <(
        apt_for amd64 apt-get -s install --no-install-recommends "$@" |
            awk '$1 == "Inst" && $2 ~ /^z?lib/ { print $2 }'
    )
    say "downloading $1 from $suite, with ${#libraries[@]} libraries"
    unpack_packages amd64 "${scratch:?}/unpacked-$name" "$@" "${libraries[@]}" ||
        die "could not download $* from Debian's $suite"
    mv -T "$scratch/unpacked-$name" "$fetched/$name"
}

# Prints a shell command that runs program $2 of $fetched/$1, with that folder's loader and libraries.
command_for() {
    local root=$fetched/$1 lib=lib/x86_64-linux-gnu loader
    loader=$root/usr/$lib/ld-linux-x86-64.so.2
    [[ -f $loader ]] || loader=$root/$lib/ld-linux-x86-64.so.2
    printf '%q ' "$loader" --library-path "$root/usr/$lib:$root/$lib" "$root/usr/bin/$2"
}
