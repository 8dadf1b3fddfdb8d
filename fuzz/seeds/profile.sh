#!/bin/sh
# Each stored profile under each command, and a start for the other kinds of input.
set -eu
bytes() { perl -e 'print pack "C*", @ARGV' "$@"; }

for command in 0 1 2; do
    for profile in tests/profiles/*.tprof; do
        for kind in 0 2; do
            { bytes $kind $command 1 1 0 0 0 0 0; cat "$profile"; } \
                >"$1/$(basename "$profile")-$kind-$command"
        done
    done
    { bytes 1 $command; head -c 103 /dev/zero; } >"$1/netbsd-$command"
    { bytes 3 $command; head -c 1000 /dev/zero; } >"$1/built-$command"
done
