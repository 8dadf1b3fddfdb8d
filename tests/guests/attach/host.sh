# shellcheck shell=dash
# What the scripts of tests/e2e/attach.rs share. They run as root on the emulated host, and all that
# they leave in /work goes back.
set -eu
export PATH=/usr/bin:/bin
/bin/busybox --install -s /bin
mkdir -p /work /etc
printf '%s::/:/bin/sh\n' root:x:0:0 nobody:x:65534:65534 >/etc/passwd
chmod 777 /work /dev/kvm /tmp
cd /work
trap 'kill ${vm-} 2>/dev/null || true; tar -cf /results .' EXIT

# Waits until the file $1 has $3 lines that match $2, while the VM lives.
await() {
    until [ "$(grep -c "$2" "$1")" -ge "$3" ]; do
        kill -0 "$vm" || { cat "$1"; exit 1; }
        sleep 0.1
    done
}

# Starts QEMU as a user with no privilege. A third of the guest's RAM lies above 4 GiB. $ram has
# more options for it.
start_qemu() {
    mkfifo -m 666 /tmp/keys /tmp/monitor.in /tmp/monitor.out
    truncate -s 64M /tmp/disk && chmod 666 /tmp/disk
    : >console
    su nobody -c "exec qemu -name guest=web,debug-threads=on -M q35 -accel kvm -cpu host -m 3G ${ram-} \
        -smp 2,maxcpus=3 -nodefaults -nic none -display none -serial stdio -monitor pipe:/tmp/monitor \
        -drive file=/tmp/disk,format=raw,if=virtio -kernel /guest/vmlinuz -initrd /guest/initrd \
        -append 'console=ttyS0 quiet cryptomgr.notests no_timer_check $*'" <>/tmp/keys >console 2>&1 &
    vm=$! answers=1
    await console ^done 1
}

# Starts one of our own guests, with these options, that runs dd.
start_our_own() {
    : >console
    tprof-vmm run --accel kvm --isolated --kernel /guest/vmlinuz "$@" -- /bin/busybox sh -c \
        'echo ready; exec busybox dd if=/dev/zero of=/dev/null bs=64k' </dev/null >console 2>&1 &
    vm=$!
    await console ^ready 1
}

# Ends that guest, and leaves in "monitored" a profile by BPF of another that runs dd.
monitor_by_bpf() {
    kill "$vm"
    tprof-vmm --accel kvm --isolated --method bpf -o monitored --kernel /guest/vmlinuz -- /bin/busybox \
        sh -c 'busybox timeout 2 busybox dd if=/dev/zero of=/dev/null bs=64k; true' </dev/null >monitored.txt 2>&1
    echo "status $?" >>monitored.txt
}

# Has the guest run a line of shell.
guest() {
    answers=$((answers + 1))
    echo "$*" >/tmp/keys
    await console ^done $answers
}

monitor() { echo "$*" >/tmp/monitor.in; }

# begin USER FILE ARGUMENT...: attaches in the background, and returns once sampling has begun.
begin() {
    local user=$1 file=$2
    shift 2
    rm -f "$file"
    su "$user" -c "cd /work; exec tprof-vmm attach -o $file $*" >"$file.txt" 2>&1 &
    echo $! >"$file.pid"
    until [ -s "$file" ] || ! kill -0 $! 2>/dev/null; do
        sleep 0.05
    done
}

# end FILE [SIGNAL]: waits for that profiler, and adds its status to what it has printed.
end() {
    local pid status=0
    read -r pid <"$1.pid"
    [ $# = 1 ] || kill "-$2" "$pid"
    wait "$pid" || status=$?
    echo "status $status" >>"$1.txt"
}

# await_samples FILE SYMBOL COUNT
await_samples() {
    local count
    until count=$(tprof-vmm analyze "$1" | awk -v it="$2" '$3 == it { gsub(",", ""); print $2 }') &&
        [ "${count:-0}" -ge "$3" ]; do
        kill -0 "$(cat "$1.pid")" || { cat "$1.txt"; exit 1; }
        sleep 1
    done
}

# Attaches $1 times, by both methods in turn, and ends every fifth by SIGKILL. Then leaves the VM's
# KiB of RAM before and after in "footprint", and its threads that are held in "held".
attach_often() {
    local turn method=ptrace signal
    # Of the guest's RAM alone: khugepaged makes QEMU's own heap grow.
    footprint() {
        awk '$1 == "Size:" { is_ram = $2 >= 1048576 } is_ram && $1 == "Rss:" { sum += $2 } END { print sum }' \
            "/proc/$vm/smaps"
    }
    footprint >footprint
    for turn in $(seq "$1"); do
        signal=INT
        [ $((turn % 5)) != 1 ] || signal=KILL
        begin root often web --method $method -F 10000
        sleep 0.2
        end often $signal
        tail -n 1 often.txt >>statuses
        [ $method = bpf ] && method=ptrace || method=bpf
    done
    footprint >>footprint
    grep -E '^(TracerPid:.[1-9]|State:.[tT])' "/proc/$vm/task/"*/status >held || true
}
