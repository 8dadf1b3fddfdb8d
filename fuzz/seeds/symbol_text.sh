#!/bin/sh
# Listings in each dialect.
set -eu
cd "$1"
cat >map <<END
0000000000000040 A percpu
ffffffff81200000 T _text
ffffffff81200000 T _stext
ffffffff81200000 T startup_64
ffffffff81200100 W memcpy
ffffffff81200100 T __memcpy
ffffffff81200200 t __x64_sys_getpid
ffffffff81200300 T _etext
ffffffff81400000 T _sinittext
ffffffff81400000 t \$x
ffffffff81400100 T _einittext
ffffffffc0000000 t probe	[virtio]
END
cat >a.cc <<END
template <class T> struct ring { void push(T, long) {} };
template struct ring<int[2]>;
void absent();
extern "C" void _RNvCs1234_4demo4main() { absent(); }
END
c++ -g -c a.cc
for form in -n -S -C -l -A -SClA -td; do nm $form a.o >nm$form; done
rm a.cc a.o
