/*
 * The `gaps` of turns.c, on bare metal and for the floor.
 *
 * The emulator interrupts only between translated blocks, so never between the two readings of the
 * clock in exits.c. Here each reading ends one interval and starts the next.
 */

#include "runtime.h"

enum { WANT_SAMPLES = 0x80, GAPS = 101, LEAST_GAP = 4000 };

static uint64_t found[GAPS];

int main(void)
{
    outb(0, WANT_SAMPLES);
    uint64_t last = rdtsc();
    for (int count = 0; count < GAPS;) {
        uint64_t before = last;
        last = rdtsc();
        if (last - before > LEAST_GAP)
            found[count++] = last - before;
    }
    for (int i = 0; i < GAPS; i++) {
        print_u64(found[i]);
        print("\n");
    }
    return 0;
}
