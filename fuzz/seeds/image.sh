#!/bin/sh
# One tiny Linux, in every format and compression.
set -eu
corpus=$(realpath "$1")
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

cat >k.c <<'END'
struct list { struct list *next, *previous; } modules;
struct mm_struct { long mm_rb; } init_mm;
struct task_struct {
    struct mm_struct *mm, *active_mm;
    union { long both; struct { int pid, tgid; }; };
    char comm[16];
} init_task = { 0, &init_mm, { 0 }, "swapper" }, *current_task;
enum module_state { LIVE, MODULE_STATE_UNFORMED } state;
const char banner[] = "Linux version 6.1.0 #1\n";
static inline __attribute__((always_inline)) int pid(void) { return current_task->pid; }
int _start(void) { return pid(); }
__asm__(".section .note.Xen, \"a\", %note; .long 4, 4, 18; .asciz \"Xen\"; .long 0x100000\n"
        ".section .orc_unwind_ip, \"a\"; .long 0\n"
        ".section .orc_unwind, \"a\"; .short 8, 0, 0x205\n"
        ".text; .balign 4; .long 0x1badb002, 0, -0x1badb002\n"
        ".section .head, \"a\"; .fill 7, 8, 0; .ascii \"ARM\\x64\"; .long 0; .text");
END
link() {
    echo "SECTIONS { . = $3; .head : { *(.head) } .text : { *(.text) } .BTF : { *(.BTF) } }" >k.ld
    $2 -O -w -nostdlib -static -fno-pie -Wl,-n,--build-id,--no-warn-rwx-segments -T k.ld k.c -o "$1"
}
link dwarf "cc -g -mcmodel=kernel" 0xffffffff81000000
link btf "cc -gbtf -mcmodel=kernel" 0xffffffff81000000
# As in a bzImage: loaded at 16 MiB, and followed by its relocations.
objcopy --change-section-lma '*-0xffffffff80000000' btf movable
perl -e 'print pack "V*", 0, 0x81000000, 0, 0x81000008, 0, 0x8100000c' >>movable
link x86-32 "cc -m32" 0x100000
link arm64 aarch64-linux-gnu-gcc 0xffff800080000000
link arm64-bare aarch64-linux-gnu-gcc 0x40000000
link arm-bare arm-linux-gnueabihf-gcc 0x40000000
objcopy --compress-debug-sections=zstd dwarf packed-dwarf
objcopy -O elf32-i386 btf narrowed
# BTF with the longer header. Its layout gives the size of the first type, whose kind is unknown.
perl -e 'print pack "v C2 V7 V4 V6 x80 C4 a20", 0xeb9f, 1, 0, 32, 0, 40, 124, 20, 40, 84,
    0, 20 << 24, 0, 0, 1, 4 << 24 | 1, 8, 13, 0, 0, 4, 0, 0, 0, "\0task_struct\0pid"' >types
objcopy --add-section .BTF=types dwarf btf-layout
aarch64-linux-gnu-objcopy -O binary arm64 Image
printf '\20' | dd of=Image bs=1 seek=17 conv=notrunc status=none
echo 'void g(void); void f(void) { g(); }' | cc -xc -shared -nostdlib -Wl,-z,noseparate-code -o so -
xz -0 <so >mini
objcopy --add-section .gnu_debugdata=mini --add-gnu-debuglink=so so stripped
for machine in "cc -m32" arm-linux-gnueabihf-gcc; do
    echo 'void g(void); void f(void) { g(); }' |
        $machine -xc -shared -fPIC -nostdlib -Wl,-z,noseparate-code -o "so32-${machine%%[ -]*}" -
done
# Go's table, with one function of 8 bytes that has a frame.
perl -e 'print pack "V C4 Q8 a8 C8 V4 V11", 0xfffffff1, 0, 0, 1, 8, 1, 0, hex shift, 72, 0, 0,
    80, 88, "main.f", 0, 2, 2, 32, 6, 0, 0, 0, 0, 16, 8, 0, 0, 0, 0, 0, 1, (0) x 5, 512' \
    "$(objdump -h so | awk '$2 == ".text" { print $4 }')" >table
objcopy --add-section .gopclntab=table so go
echo x86-32 | cpio -o -H newc --quiet >initrd
perl -e 'print pack "V*", 0x1badb002, 1 << 16, -0x1baeb002, (1 << 20) x 2, 0, 0, 1 << 20' >flat
printf '.section .modinfo\n.text\nf: nop\ng: nop\n' | cc -g -gz -c -xassembler -o module -
objcopy -O pei-x86-64 -j .text --change-addresses 0x7f401000 btf stub
objcopy --add-section .linux=Image --change-section-vma .linux=0x1000000 stub uki
lz4 <btf >frame

# seed KIND NAME: the kinds are those of targets/image.rs.
seed() { { perl -e "print chr($1), chr(0) x 12"; cat; } >"$corpus/$2-$1"; }
# payload COMPRESSOR FILE
payload() { $1 <"$2"; [ "$1" = gzip ] || perl -e 'print pack "V", -s shift' "$2"; }

for file in dwarf btf btf-layout x86-32 arm64 arm64-bare arm-bare packed-dwarf narrowed \
    Image so so32-cc so32-arm go stripped flat module uki frame; do
    seed 0 "file-$file" <$file
done
seed 1 plain <btf
seed 1 relocations <movable
seed 2 plain <Image
seed 5 plain <initrd
for pack in gzip "xz -0 -C crc32" "lzma -0" zstd "lz4 -l" "bzip2 -1" lzop; do
    name=${pack%% *}
    $pack <btf | seed 0 "$name"
    payload "$pack" btf | seed 1 "$name"
    $pack <Image | seed 3 "$name"
    payload "$pack" Image | seed 4 "$name"
    $pack <initrd | seed 5 "$name"
done
