#include "workload.h"

__attribute__((noipa)) static uint64_t fibonacci(uint64_t n)
{
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

uint64_t workload(void)
{
    return fibonacci(36);
}
