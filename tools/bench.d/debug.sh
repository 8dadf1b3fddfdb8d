# shellcheck shell=bash
# The vmlinux with DWARF that `debug-info` reads: that of the 6.12 cloud kernel.

fetch_debug_kernel() {
    local folder=${cache:?}/hosts/debug release
    release=$(kernel_release)
    [[ -f $folder/vmlinux-$release ]] && return
    say "downloading the debug package of Linux $release"
    unpack_packages amd64 "${scratch:?}/debug" "linux-image-$release-dbg" ||
        die "apt no longer offers it; delete ${kernels:?}/6.12-cloud, and run this again"
    rm -rf "$folder"
    ln -s "vmlinux-$release" "$scratch/debug/usr/lib/debug/boot/vmlinux"
    mv -T "$scratch/debug/usr/lib/debug/boot" "$folder"
}

kernel_release() {
    grep -aoE 'Linux version [0-9][^ ]*' "$kernels/6.12-cloud/vmlinux" | awk 'NR == 1 { print $3 }'
}
