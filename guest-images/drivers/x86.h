/* What the Intel and AMD backends share. */
#pragma once

#include "backend.h"
#include "runtime.h"

extern const struct backend intel_backend, amd_backend;

/* The bits of an event select that both makers define alike. */
enum {
    SELECT_USER = 1 << 16,
    SELECT_KERNEL = 1 << 17,
    SELECT_INTERRUPT = 1 << 20,
    SELECT_ENABLE = 1 << 22,
};

/* Whether RDMSR of `msr` works. A hypervisor may pass on the CPUID of a PMU that it lacks. */
bool is_readable(uint32_t msr);

/* Has an overflow raise an NMI, which can sample code that runs with interrupts off. */
void unmask_lvtpc(void);
