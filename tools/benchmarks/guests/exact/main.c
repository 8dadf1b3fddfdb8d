/* Runs one workload, on bare metal or as a process. Both link the same object file. */

#include "workload.h"

volatile uint64_t result;

int main(void)
{
    result = workload();
    return 0;
}
