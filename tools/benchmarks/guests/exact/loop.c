#include "workload.h"

uint64_t workload(void)
{
    uint64_t sum = 0;
    for (uint64_t i = 0; i < 250000000; i++) {
        sum += i;
        __asm__("" : "+r"(sum));
    }
    return sum;
}
