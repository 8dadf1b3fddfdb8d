/* What both tools count beside a workload. */

#include "workload.h"

uint64_t workload(void)
{
    return 0;
}
