# shellcheck shell=bash
# The system in which `startup` and `workloads` run: Debian 13, with QEMU, virtme-ng, Python and a C
# compiler. It is only unpacked, so what its packages' scripts would have done is done here.

fetch_system() {
    local suite=trixie root=${scratch:?}/system kernel=${kernels:?}/6.12-cloud packages release
    [[ -d ${fetched:?}/system ]] && return
    mapfile -t packages < <(
        apt_for amd64 apt-get -s install --no-install-recommends '?essential' qemu-system-x86 \
            virtme-ng virtiofsd busybox-static udev kmod xz-utils mawk make gcc libc6-dev |
            awk '$1 == "Inst" { print $2 }'
    )
    say "downloading ${#packages[@]} packages from $suite"
    unpack_packages amd64 "$root" "${packages[@]}" || die "could not download Debian's $suite"

    ln -s gcc "$root/usr/bin/cc"
    ln -s mawk "$root/usr/bin/awk"
    ln -s ../bin/busybox "$root/usr/sbin/ip"
    ln -s ../bin/busybox "$root/usr/sbin/poweroff"
    cat "$root"/usr/share/ca-certificates/mozilla/* >"$root/etc/ssl/certs/ca-certificates.crt"
    touch "$root"/etc/{fstab,hosts,shadow}
    cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
    cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
    release=$(kernel_release)
    mkdir -p "$root/usr/lib/modules"
    cp -r "$kernel/modules" "$root/usr/lib/modules/$release"
    cp "$kernel/vmlinuz" "$root/boot/vmlinuz-$release"
    cp "$kernel/config" "$root/boot/config-$release"

    local lib=$root/usr/lib/x86_64-linux-gnu
    local loader=("$lib/ld-linux-x86-64.so.2" --library-path "$lib")
    "${loader[@]}" "$root/usr/sbin/depmod" -b "$root" "$release"
    PYTHONHOME=$root/usr "${loader[@]}" "$root/usr/bin/python3" -m compileall -qq -s "$root" -p / \
        "$root"/usr/lib/python3* || true
    mv -T "$root" "$fetched/system"
}
