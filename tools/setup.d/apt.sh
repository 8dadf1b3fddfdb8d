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

# With these apt gives up before it removes or downgrades anything.
only_add=(-qq --no-install-recommends --no-remove --no-allow-downgrades -o APT::Get::force-yes=false)

can_install() {
    refresh_lists
    apt-get -s "${only_add[@]}" install "$@" &>/dev/null
}

install_packages() {
    refresh_lists
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get "${only_add[@]}" -o DPkg::Lock::Timeout=300 install "$@" >&2 ||
        die "apt could not install these, or only by removing or downgrading a package: $*"
}

# apt's unprivileged user cannot write into a home folder.
as_user=(-qq -o APT::Sandbox::User="$(id -un)")

# apt_in FOLDER PURPOSE PROGRAM OPTION... -- ARGUMENT...
# Runs one of apt's programs on lists in FOLDER, which are fetched with the OPTIONs the first time.
apt_in() {
    local state=$1 purpose=$2 program=$3
    local options=(
        "${as_user[@]}" -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state"
        -o Dir::Cache::pkgcache=pkgcache.bin -o Acquire::Languages=none
        -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false
    )
    shift 3
    while [[ $1 != -- ]]; do
        options+=("$1")
        shift
    done
    shift
    if [[ ! -d $state/lists ]]; then
        mkdir -p "$state"/{lists,archives}/partial
        say "fetching apt's package lists for $purpose"
        # A third party's source may have nothing for an architecture.
        apt-get "${options[@]}" update >&2 || say "going on with the lists that there are"
    fi
    "$program" "${options[@]}" "$@"
}

# Runs apt's program $2 for architecture $1.
apt_for() {
    local arch=$1 program=$2 state=${scratch:?}/apt-$1
    shift 2
    if [[ $arch == "${machine:?}" ]]; then
        "$program" "${as_user[@]}" "$@"
    else
        apt_in "$state" "$arch" "$program" -o Dir::State::Status=/dev/null \
            -o APT::Architecture="$arch" -o APT::Architectures="$arch" -- "$@"
    fi
}

# Prints the dependencies, on architecture $1, of package $2 whose names match $3.
dependencies() {
    apt_for "$1" apt-cache depends "$2" |
        awk -v pattern="$3" '$1 ~ /Depends:$/ && $2 ~ pattern { print $2 }' || true
}

# Unpacks into the folder $1 the packages that the command $2... downloads.
unpack_with() {
    local root=$1 debs deb
    shift
    debs=$(mktemp -d -p "$scratch")
    (cd "$debs" && "$@") || return
    for deb in "$debs"/*.deb; do
        dpkg-deb -x "$deb" "$root" || return
    done
    rm -r "$debs"
}

# Unpacks packages $3... of architecture $1 into the folder $2.
unpack_packages() { unpack_with "$2" apt_for "$1" apt-get download "${@:3}"; }

# Runs a command that downloads, and once more with fresh lists if that fails.
with_lists() { "$@" || { refresh_lists && "$@"; }; }
