# shellcheck shell=bash
# QEMU 8 or later, unpacked into the cache where apt cannot install one. The system is not changed.
#
# Each emulator has a folder, PROGRAM/. It holds Debian's packages in root/, and a script, PROGRAM,
# that runs the emulator with their libraries and firmware.

qemus=${cache:?}/qemu
# Older ones compute wrong flags: see docs/reference/hosts.md.
least_qemu=8

# Prints the major version of the newest emulator $1 that runs, or 0. A cached QEMU also uses the
# system's libraries, so it stops working if one of those is removed.
qemu_version() {
    { echo 0; "$1" -version || true; "$qemus/$1/$1" -version || true; } 2>/dev/null |
        sed -nE 's/^(QEMU emulator version )?([0-9]+)([.].*)?$/\2/p' | sort -n | tail -n1
}

qemu_package() {
    case $1 in
    qemu-system-x86_64) echo qemu-system-x86 ;;
    qemu-system-aarch64) echo qemu-system-arm ;;
    esac
}

# Prints the mirror and the name of the backports for this machine's Debian release, if it has one.
backports() {
    # shellcheck disable=SC2016 # apt fills these in.
    apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Origin: Debian' 'Label: Debian' |
        awk '$2 ~ /^[a-z]+$/ && !found++ { print $1, $2 "-backports" }'
}

# Runs apt-get with the machine's sources and its backports, on lists in the scratch folder.
apt_with_backports() {
    local state=${scratch:?}/apt-backports list='' mirror suite
    local options=(-o Dir::Etc::SourceList="$state/sources.list")
    if [[ ! -d $state ]]; then
        mkdir -p "$state"
        eval "$(apt-config shell list Dir::Etc::SourceList/f)"
        [[ ! -f $list ]] || cp "$list" "$state/sources.list"
        # shellcheck disable=SC2016 # apt fills this in.
        if read -r mirror suite < <(backports) &&
            [[ $(apt-get indextargets --no-release-info --format '$(RELEASE)') != *"$suite"* ]]; then
            printf '\ndeb %s %s main\n' "$mirror" "$suite" >>"$state/sources.list"
        fi
    fi
    apt_in "$state" "${machine:?} with backports" apt-get "${options[@]}" -- "$@"
}

write_launcher() {
    local libraries=lib/x86_64-linux-gnu
    [[ $machine == arm64 ]] && libraries=lib/aarch64-linux-gnu
    # The loader expands $ORIGIN itself, so a colon in the cache's path does not split the list.
    cat >"$1" <<END
#!/bin/sh
root=\${0%/*}/root
export LD_LIBRARY_PATH='\$ORIGIN/../$libraries:\$ORIGIN/../../$libraries'
exec "\$root/usr/bin/${1##*/}" -L "\$root/usr/share/qemu" -L "\$root/usr/share/seabios" "\$@"
END
    chmod +x "$1"
}

# Unpacks the emulator $1, and what the system lacks for it. The rest are options for apt-get.
unpack_qemu() {
    local program=$1 work=$scratch/$1 own packages
    shift
    own=("$(qemu_package "$program")" qemu-system-common qemu-system-data)
    [[ $program == *x86_64 ]] && own+=(seabios)
    # A line reads: Inst NAME [INSTALLED-VERSION] (VERSION SOURCES).
    mapfile -t packages < <(
        apt_with_backports -s "$@" install --reinstall --no-install-recommends --ignore-hold "${own[@]}" |
            sed -nE 's/^Inst ([^ ]+) (\[[^]]*\] )?\(([^ ]+) .*/\1=\3/p'
    )
    ((${#packages[@]})) || return
    say "downloading ${#packages[@]} packages for $program"
    rm -rf "$work"
    mkdir -p "$work" "$qemus"
    unpack_with "$work/root" apt_with_backports download "${packages[@]}" || return
    write_launcher "$work/$program"
    "$work/$program" -version >/dev/null || return
    rm -rf "${qemus:?}/$program"
    mv -T "$work" "$qemus/$program"
}

# Whether the command $2..., an apt-get with its options, would install a new enough emulator $1.
offers_new_qemu() {
    local package version
    package=$(qemu_package "$1")
    version=$("${@:2}" -s install --reinstall --no-install-recommends --ignore-hold "$package" 2>/dev/null |
        sed -nE "s/^Inst $package (\[[^]]*\] )?\(([0-9]+:)?([0-9]+).*/\3/p") || true
    ((${version:-0} >= least_qemu))
}

# Gets the emulator $1 of the machine's own release: from apt, if that takes nothing away and
# replaces no QEMU.
get_released_qemu() {
    local package
    package=$(qemu_package "$1")
    if ! have "$1" && can_install "$package"; then
        install_packages "$package"
    else
        say "apt cannot install $package without changing other packages; unpacking it into $qemus"
        unpack_qemu "$1" || die "could not download $package"
    fi
}

# Gets a new enough emulator $1 if there is one, and else any.
get_qemu() {
    local suite
    # A container starts with no lists, which also name the release and its mirror.
    [[ -n $(apt-get indextargets 'Created-By: Packages') ]] || refresh_lists
    if offers_new_qemu "$1" apt-get; then
        get_released_qemu "$1"
    elif read -r _ suite < <(backports) && offers_new_qemu "$1" apt_with_backports -t "$suite" &&
        unpack_qemu "$1" -t "$suite"; then
        say "unpacked $1 from $suite into $qemus"
    else
        say "found no $1 of version $least_qemu or later; tprof-vmm works around an older one's faults"
        (($(qemu_version "$1"))) || get_released_qemu "$1"
    fi
}
