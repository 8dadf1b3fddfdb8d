#include "workload.h"

enum { LIMIT = 2000000, ROUNDS = 25 };

static uint8_t crossed_in[LIMIT];

uint64_t workload(void)
{
    uint64_t primes = 0;
    for (uint8_t round = 1; round <= ROUNDS; round++)
        for (uint32_t n = 2; n < LIMIT; n++) {
            if (crossed_in[n] == round)
                continue;
            primes++;
            for (uint32_t multiple = 2 * n; multiple < LIMIT; multiple += n)
                crossed_in[multiple] = round;
        }
    return primes;
}
