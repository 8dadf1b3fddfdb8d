# shellcheck shell=bash
# What Arm guests need besides a kernel: programs to run in them, and Rust for aarch64.

roots=${cache:?}/roots
triple=aarch64-unknown-linux-gnu
conda_rust=1.94.0

# Unpacks BusyBox, and on arm64 perf with its libraries, as the root for architecture $1.
fetch_root() {
    local arch=$1 root=${scratch:?}/root-$1 native=$scratch/busybox packages=(busybox-static) applet
    if [[ $arch == arm64 ]]; then
        # perf also depends on whole interpreters, for scripts that no guest here runs.
        mapfile -t -O 1 packages < <(
            apt_for arm64 apt-get -s -o Dir::State::Status=/dev/null install \
                --no-install-recommends linux-perf |
                awk '$1 == "Inst" && $2 ~ /^(linux-perf$|z?lib)/ && $2 !~ /-(stdlib|minimal)$/ { print $2 }'
        )
        [[ ${packages[*]} == *linux-perf* ]] || return
    fi
    say "downloading ${#packages[@]} of Debian's $arch packages"
    unpack_packages "$arch" "$root" "${packages[@]}" || return
    rm -rf "${root:?}/usr/share"

    # Only a BusyBox that runs can list its applets, and every architecture's has the same.
    [[ -d $native ]] || unpack_packages "${machine:?}" "$native" busybox-static || return
    local home=bin
    [[ -f $root/bin/busybox ]] || home=usr/bin
    for applet in $("$native/$home/busybox" --list); do
        [[ -e $root/$home/$applet ]] || ln -s busybox "$root/$home/$applet"
    done
    mkdir -p "$roots"
    mv -T "$root" "$roots/$arch"
}

has_cross_rust() {
    [[ -d $cache/rust/lib/rustlib/$triple || -d $(rustc --print sysroot)/lib/rustlib/$triple ]]
}

# rustup adds a target only to toolchains that it can download. conda-forge has a whole toolchain,
# which tools/cross prefers when it is there.
fetch_cross_rust() {
    say "getting Rust's standard library for $triple"
    have rustup && timeout 300 rustup -q target add "$triple" 2>/dev/null && return
    have micromamba || die "rustup cannot add the target $triple: install rustup or micromamba," \
        "or unpack Debian's libstd-rust-web-dev:arm64 beside its rustc-web"
    # conda writes the prefix into what it installs, so this folder cannot be made elsewhere.
    micromamba create -q -y -p "$cache/rust" -c conda-forge --override-channels --no-deps \
        {rust,rust-std-"$triple",rust-std-x86_64-unknown-linux-gnu}="$conda_rust" >&2 && return
    rm -rf "$cache/rust"
    die "could not get Rust $conda_rust from conda-forge"
}
