# shellcheck shell=bash
# QEMU, unpacked into the cache where apt cannot install it. The system is not changed.
#
# Each emulator has a folder, PROGRAM/. It holds Debian's packages in root/, and a script, PROGRAM,
# that runs the emulator with their libraries and firmware.

qemus=${cache:?}/qemu

# A cached QEMU also uses the system's libraries, so it stops working if one of those is removed.
has_qemu() { have "$1" || "$qemus/$1/$1" -version &>/dev/null; }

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

# Backports have the newest QEMU that fits the system's C library.
fetch_qemu() {
    local suite
    read -r _ suite < <(backports) && unpack_qemu "$1" -t "$suite" && return
    unpack_qemu "$1" || die "could not download $(qemu_package "$1")"
}

# Gets the emulator $1, from apt if that takes nothing away.
get_qemu() {
    local package
    package=$(qemu_package "$1")
    if can_install "$package"; then
        install_packages "$package"
    else
        say "apt cannot install $package without removing or downgrading a package; unpacking it into $qemus"
        fetch_qemu "$1"
    fi
}
