# shellcheck shell=bash
# The emulated host, with another kernel or another QEMU.
#
# Each host gets a cache of its own in the scratch folder, made of links to the real one. The tests
# and tprof-vmm both take their kernels from there, so a kernel that is put in the place of 6.12
# becomes the host's, and the guest of each test that asks for 6.12.

# Writes the script $1, which runs the QEMU of Debian's suite $2 for architecture $3.
write_qemu_launcher() {
    local name=qemu-$2 root=${fetched:?}/qemu-$2
    fetch_programs "$name" "$2" qemu-system-{x86,arm,common,data} seabios
    cat >"$1" <<END
#!/usr/bin/env bash
export QEMU_MODULE_DIR=${root@Q}/usr/lib/x86_64-linux-gnu/qemu
exec $(command_for "$name" "qemu-system-$3") -L ${root@Q}/usr/share/qemu -L ${root@Q}/usr/share/seabios "\$@"
END
    chmod +x "$1"
}

# Runs the command $2... with host $1 as the emulated host, even if this machine's KVM would do.
on_emulated_host() (
    export XDG_CACHE_HOME=${scratch:?}/$1 TPROF_TEST_ACCEL=emulated
    # Some checks of attach are only in the full matrix.
    [[ $* != *attach::* ]] || export TPROF_TEST_MATRIX=full
    unset TPROF_QEMU TPROF_ARM_HOST
    [[ $1 != qemu-* ]] || export TPROF_QEMU=$scratch/$1/qemu
    exec "${@:2}"
)

prepare_emulated_host() {
    local host=$1 links=$scratch/$1/tprof-vmm entry found
    local kernel=$links/kernels/6.12-cloud qemu=$scratch/$1/qemu arch=x86_64 row='emulated host'
    [[ $host != *-arm64 ]] || kernel+=-arm64 arch=aarch64 row='arm64 host'
    mkdir -p "$links/kernels"
    ln -s "${kernels:?}"/* "$links/kernels"
    for entry in "${cache:?}"/*; do
        [[ $entry == "$kernels" ]] || ln -s "$entry" "$links"
    done

    case $host in
    linux-6.1) ln -sfT "$kernels/6.1-cloud" "$kernel" ;;
    linux-sid)
        fetch_sid_kernel distribution
        [[ -f $fetched/distribution/vmlinux ]] || unpack_host_kernel "$fetched/distribution"
        ln -sfT "$fetched/distribution" "$kernel"
        ;;
    linux-sid-arm64)
        fetch_sid_kernel distribution-arm64
        ln -sfT "$fetched/distribution-arm64" "$kernel"
        ;;
    qemu-7.2*) write_qemu_launcher "$qemu" bookworm $arch ;;
    qemu-sid*) write_qemu_launcher "$qemu" sid $arch ;;
    esac

    # tprof-vmm passes over a kernel that it cannot use, and the checks would then try another.
    found=$(on_emulated_host "$host" "${vmm:?}" doctor | grep -E "^(yes|no) +$row") || true
    [[ $found == yes*"$kernel/"* && ($host != qemu-* || $found == *"$qemu"*) ]] ||
        die "tprof-vmm does not take $host as its host: $found"
    found=$(sed -nE 's/^# Linux.* ([0-9][^ ]*) Kernel Configuration$/Linux \1/p' "$kernel/config")
    [[ $host != qemu-* ]] || found+=", $("$qemu" -version | sed -n 1p)"
    say "$host is $found"
}

# check_on_emulated_host HOST CHECK TEST
check_on_emulated_host() {
    on_emulated_host "$1" "${e2e:?}" --exact "$3" &>"$(log_of "$1" "$3")" || true
    print_verdict "$@"
}
