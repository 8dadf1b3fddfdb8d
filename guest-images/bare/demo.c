/*
 * The demo guest: a make-believe packet pipeline whose profile is known in advance.
 *
 *     main -> receive_batch -> verify_checksum   50%
 *                           -> parse_headers     15%
 *          -> forward_batch -> lookup_route      30%
 *                           -> update_counters    5%
 *
 * The four leaves run the same loop, so their shares of the time are their shares of the
 * iterations. Interrupts stay off: a profiler inside the guest would see none of this.
 */

#include <runtime.h>

enum { RUN_MS = 2000, SHORTEST_ROUND_MS = 8 };

/* Equal alignment gives each copy of the loop the same place in its cache line. */
#define STAGE static __attribute__((noinline, aligned(64))) void

static inline __attribute__((always_inline)) void work(uintptr_t iterations)
{
    /* Asking for the frame's address makes even a leaf set up its frame pointer. */
    uintptr_t state = (uintptr_t)__builtin_frame_address(0);
#ifdef __x86_64__
    __asm__ volatile("1: add %1, %0\n"
                     "rol $7, %0\n"
                     "xor %1, %0\n"
                     "dec %1\n"
                     "jnz 1b"
                     : "+r"(state), "+r"(iterations));
#else
    __asm__ volatile("1: add %0, %0, %1\n"
                     "ror %0, %0, #7\n"
                     "eor %0, %0, %1\n"
                     "subs %1, %1, #1\n"
                     "bne 1b"
                     : "+r"(state), "+r"(iterations)
                     :
                     : "cc");
#endif
}

STAGE verify_checksum(uintptr_t packets)
{
    work(50 * packets);
}

STAGE lookup_route(uintptr_t packets)
{
    work(30 * packets);
}

STAGE parse_headers(uintptr_t packets)
{
    work(15 * packets);
}

STAGE update_counters(uintptr_t packets)
{
    work(5 * packets);
}

STAGE receive_batch(uintptr_t packets)
{
    verify_checksum(packets);
    parse_headers(packets);
}

STAGE forward_batch(uintptr_t packets)
{
    lookup_route(packets);
    update_counters(packets);
}

int main(void)
{
    const uint64_t millisecond = clock_khz();
    if (!millisecond) {
        print("demo guest: the hypervisor does not give the clock's rate\n");
        return 1;
    }
    print("demo guest: expect verify_checksum 50%, lookup_route 30%, parse_headers 15%, "
          "update_counters 5%\n");

    /* KVMs differ a thousandfold in speed, so a batch grows until the calls cost next to nothing. */
    uintptr_t packets = 1;
    const uint64_t start = read_clock();
    for (uint64_t round = start; round - start < RUN_MS * millisecond; round = read_clock()) {
        receive_batch(packets);
        forward_batch(packets);
        if (read_clock() - round < SHORTEST_ROUND_MS * millisecond)
            packets *= 2;
    }
    return 0;
}
