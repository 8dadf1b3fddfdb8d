# shellcheck shell=bash
# Linux with kvm-intel, on Bochs's emulated Haswell. The tests and tprof-vmm run inside, in one boot.
#
# A compiler would take minutes there. So the tests first run on this machine, with a cc that keeps
# what it builds, and inside the same cc hands those files back.

# Bochs 3.0 is trixie's. Stepping fails on 2.7, and 3.1 crashes the host's kernel.
fetch_bochs() {
    fetch_programs bochs trixie bochs bochs-term bochsbios vgabios xorriso isolinux syslinux-common
}

# Copies files $2... to the same paths under the folder $1, with the libraries of each program.
copy_with_libraries() {
    local root=$1
    shift
    { printf '%s\n' "$@" && { ldd "$@" 2>/dev/null || true; } | sed -nE 's|^\t[^/]*(/.*) \(0x.*|\1|p'; } |
        sort -u | xargs -d '\n' cp -L --parents -t "$root"
}

# Fills the folder $1 with the host's files, for the tests $2...
make_bochs_root() {
    local root=$1 test module
    shift
    mkdir -p "$root"/{bin,built,dev,modules,proc,sys,tmp,cache/tprof-vmm/kernels}
    cp tools/test-hosts.d/{cc,init} "$root/bin"
    mkdir "$root.path"
    ln -s "$root/bin/cc" "$root.path"
    # With an empty cache a test of Linux ends once it has built its programs, which saves a boot.
    for test; do
        REAL_CC=$(command -v cc) BUILT=$root/built PATH=$root.path:$PATH XDG_CACHE_HOME=$root/tmp \
            "${e2e:?}" --exact "$test" || true
    done &>"${logs:?}/intel/build.log"

    printf '%s\n' "$@" >"$root/tests"
    copy_with_libraries "$root" "$e2e" "${vmm:?}" /bin/{busybox,sh}
    strip "$root$e2e" "$root$vmm"
    ln -s "$e2e" "$root/bin/e2e"
    (cd "${kernels:?}" && cp --parents 6.12-cloud/vmlinuz "$root/cache/tprof-vmm/kernels")
    for module in irqbypass kvm kvm-intel; do
        find "$kernels/6.12-cloud/modules" -name "$module.ko.xz" -exec xz -dc {} + >"$root/modules/$module.ko"
    done
}

# Makes $1/host.iso, whose initramfs is the folder $1/root.
make_bochs_iso() {
    local bochs=${fetched:?}/bochs iso=$1/iso
    mkdir "$iso"
    cp "$bochs"/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} "$iso"
    cp "$kernels/6.12-cloud/vmlinuz" "$iso"
    (cd "$1/root" && find . | cpio --quiet -o -H newc -R 0:0) >"$iso/initrd"
    cat >"$iso/isolinux.cfg" <<END
default host
label host
kernel vmlinuz
append initrd=initrd rdinit=/bin/init console=ttyS0,115200 quiet oops=panic panic=-1 reboot=t \
mitigations=off nokaslr tsc=reliable no_timer_check cryptomgr.notests transparent_hugepage=always
END
    eval "$(command_for bochs xorriso)" '-as mkisofs -quiet -o "$1/host.iso"' \
        '-b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table "$iso"'
}

# Boots $1/host.iso until it powers off or resets. Its console is written to $1/console.
run_bochs() (
    cd "$1" || exit
    ln -s "$fetched/bochs/usr/share" share
    cat >bochsrc <<END
cpu: model=corei7_haswell_4770, count=1, ips=200000000, ignore_bad_msrs=1, reset_on_triple_fault=0
memory: guest=2048, host=2048
clock: sync=none
romimage: file=share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=host.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
speaker: enabled=0
log: /dev/null
panic: action=fatal
END
    export LTDL_LIBRARY_PATH=$fetched/bochs/usr/lib/x86_64-linux-gnu/bochs/plugins TERM=vt100
    # Bochs ignores SIGTERM, so timeout follows it with SIGKILL, also when it only passes one on.
    eval "exec timeout --foreground -k 1 1h $(command_for bochs bochs-bin) -q -f bochsrc"
)

check_under_bochs() {
    local work=${scratch:?}/intel names check test
    mapfile -t names < <(checks_of intel | cut -d' ' -f2)
    mkdir "$work"
    make_bochs_root "$work/root" "${names[@]}"
    make_bochs_iso "$work" &>"$logs/intel/bochs.log"
    ln -s "$logs/intel/console.log" "$work/console"
    run_bochs "$work" &>>"$logs/intel/bochs.log" || true
    while read -r check test; do
        tr -d '\r' <"$work/console" |
            awk -v test="$test" '$1 == "==" { is_its = $2 == test } is_its' >"$(log_of intel "$test")" || true
        print_verdict intel "$check" "$test"
    done < <(checks_of intel)
}
