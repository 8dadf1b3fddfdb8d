#!/bin/sh
# Each model, each quirk on each family, and each way to name an event.
set -eu
folder=$1 number=0
seed() {
    number=$((number + 1))
    # The zeros are room for the guest's actions.
    { printf '%s\n' "$1"; head -c 256 /dev/zero; } >"$folder/$number"
}
for model in intel-v1 intel-v2 intel-v3 intel-v5 amd-10h amd-15h amd-19h armv7; do
    seed "$model"
done
for model in intel amd-zen4 armv8; do
    seed "$model,counters=2,clock=exact,skid=3,seed=0x1"
    for quirk in junk-at-reset firmware-counter foreign-overflow merged-overflows late-nmi \
        no-counters one-counter narrow-counters hidden-events short-cpuid stuck-counters \
        no-interrupts faulting-registers; do
        seed "$model,quirk=$quirk"
    done
done
seed intel,width=40,cpu=6-0x55,clock=time
seed host,counters=4,events=cycles+instructions+r1c4
seed none
for events in cycles:u,1000 instructions:k,=200,calls r0x1c4:uk probe:vfs_read:k kvm:exits \
    L1-dcache-load-misses llc-misses ExRetBrn inst_retired INST_RETIRED.ANY_P:c=1 \
    skl::BR_INST_RETIRED:NEAR_CALL page-faults; do
    seed "-e $events"
done
