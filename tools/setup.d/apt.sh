# shellcheck shell=bash
# Debian's packages, for this machine or for another architecture.
#
# Another architecture's lists are kept in the scratch folder, so the machine's dpkg and apt never
# learn of it, and no privilege is needed.

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        die "there is no sudo; run this as root, then run ${me:?} again: $*"
    fi
}

lists_are_fresh=false
refresh_lists() {
    $lists_are_fresh && return
    say "updating apt's package lists"
    as_root apt-get -qq update || say "some lists could not be updated; going on with the rest"
    lists_are_fresh=true
}

install_packages() {
    refresh_lists
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@" >&2
}

# Runs apt's program $2 for architecture $1.
apt_for() {
    local arch=$1 program=$2 state=${scratch:?}/apt-$1
    shift 2
    # apt's unprivileged user cannot write into a home folder.
    local options=(-qq -o APT::Sandbox::User="$(id -un)")
    if [[ $arch != "${machine:?}" ]]; then
        options+=(
            -o APT::Architecture="$arch" -o APT::Architectures="$arch" -o Acquire::Languages=none
            -o Dir::State::Lists="$state/lists" -o Dir::State::Status="$state/status"
            -o Dir::Cache="$state" -o Dir::Cache::pkgcache=pkgcache.bin
            -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false
        )
        if [[ ! -d $state ]]; then
            mkdir -p "$state"/{lists,archives}/partial
            touch "$state/status"
            say "fetching apt's package lists for $arch"
            # A third party's source may have nothing for this architecture.
            apt-get "${options[@]}" update >&2 || say "going on with the lists that there are"
        fi
    fi
    "$program" "${options[@]}" "$@"
}

# Prints the dependencies, on architecture $1, of package $2 whose names match $3.
dependencies() {
    apt_for "$1" apt-cache depends "$2" |
        awk -v pattern="$3" '$1 ~ /Depends:$/ && $2 ~ pattern { print $2 }' || true
}

# Unpacks packages $3... of architecture $1 into the folder $2.
unpack_packages() {
    local arch=$1 root=$2 debs deb
    shift 2
    debs=$(mktemp -d -p "$scratch")
    (cd "$debs" && apt_for "$arch" apt-get download "$@") || return
    for deb in "$debs"/*.deb; do
        dpkg-deb -x "$deb" "$root" || return
    done
    rm -r "$debs"
}

# Runs a command that downloads, and once more with fresh lists if that fails.
with_lists() { "$@" || { refresh_lists && "$@"; }; }
