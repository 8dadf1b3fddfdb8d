# shellcheck shell=bash
# Stock kernels, unpacked into the cache as NAME/{vmlinuz,config,modules}.

kernels=${cache:?}/kernels

architecture_of() {
    case $1 in
    *-arm64) echo arm64 ;;
    *-armmp) echo armhf ;;
    distribution) echo "${machine:?}" ;;
    *) echo amd64 ;;
    esac
}

# Prints the package that holds kernel $1 today. Versions leave the mirrors; meta-packages stay.
image_package() {
    local series=${1%%-*} flavour=${1#*-} metas meta image
    case $flavour in
    cloud) flavour=cloud-amd64 ;;
    generic) flavour=amd64 ;;
    esac
    metas=("linux-image-$series-$flavour" "linux-image-$flavour")
    if [[ $1 == distribution* ]]; then
        series='[0-9]+'
        metas=("linux-image-cloud-$(architecture_of "$1")" linux-image-virtual)
    fi
    for meta in "${metas[@]}"; do
        image=$(dependencies "$(architecture_of "$1")" "$meta" "^linux-image-${series}[.]")
        [[ -n $image ]] && echo "${image%%$'\n'*}" && return
    done
    return 1
}

# Unpacks the packages of kernel $1 into the folder $2.
download_kernel() {
    local arch image parts
    arch=$(architecture_of "$1")
    image=$(image_package "$1") || return
    # Ubuntu keeps the modules in a package of their own, and Debian's newer kernels are in three.
    mapfile -t parts < <(dependencies "$arch" "$image" '^linux-(base|binary|modules)-[0-9]')
    say "downloading $image"
    unpack_packages "$arch" "$2" "$image" "${parts[@]}"
}

# The folder of the kernel that stands in for $1 where apt does not offer that one.
stand_in_for() {
    case $1 in
    *-arm64) echo distribution-arm64 ;;
    *) echo distribution ;;
    esac
}

has_kernel() { [[ -d $kernels/$1 ]] || { ! ${tests:?} && [[ -d $kernels/$(stand_in_for "$1") ]]; }; }

# The kernel's folder appears by one rename, so it is either whole or absent.
fetch_kernel() {
    local name=$1 work=${scratch:?}/$1
    mkdir -p "$work/kernel"
    if ! with_lists download_kernel "$name" "$work/root"; then
        image_package "$name" >/dev/null && die "could not download the $name kernel"
        $tests && die "apt offers no $name kernel: the tests need Debian 12's packages"
        [[ $name == distribution* ]] &&
            die "apt offers no known kernel: put one's vmlinuz and modules/ in $kernels/$name"
        say "apt offers no $name kernel; taking the distribution's own"
        fetch_kernel "$(stand_in_for "$name")"
        return
    fi
    local modules=$work/root/lib/modules file
    [[ -d $modules ]] || modules=$work/root/usr/lib/modules
    mv "$modules"/* "$work/kernel/modules"
    for file in vmlinuz config; do
        if [[ -f $work/kernel/modules/$file && ! -L $work/kernel/modules/$file ]]; then
            mv "$work/kernel/modules/$file" "$work/kernel"
        else
            mv "$work/root/boot/$file"-* "$work/kernel/$file"
        fi
    done
    mv -T "$work/kernel" "$kernels/$name"
}

# Debian's Xen and its debug file, as xen/{xen.gz,xen-syms}.
fetch_xen() {
    local work=${scratch:?}/xen package
    package=$(dependencies amd64 xen-system-amd64 '^xen-hypervisor-[0-9.]+-amd64$')
    [[ -n $package ]] || return
    say "downloading $package"
    mkdir -p "$work/kept"
    unpack_packages amd64 "$work/root" "$package" "$package-dbg" &&
        mv "$work"/root/boot/xen-*.gz "$work/kept/xen.gz" &&
        mv "$work"/root/usr/lib/debug/boot/xen-syms-*-amd64 "$work/kept/xen-syms" &&
        mv -T "$work/kept" "$kernels/xen"
}

# QEMU boots an ELF kernel directly, which spares the emulated host's CPU the decompression.
# The offsets are those of setup_sects, payload_offset and payload_length in the x86 boot protocol.
unpack_host_kernel() {
    local image=$1/vmlinuz sectors offset length
    read -r sectors < <(od -An -tu1 -j $((0x1f1)) -N1 "$image")
    read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$image")
    # The payload's last four bytes are its unpacked size, and no part of the stream.
    dd if="$image" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) \
        count=$((length - 4)) bs=1M status=none | zstd -qd >"$1/.partial" &&
        mv "$1/.partial" "$1/vmlinux"
}
