/*
 * How a request's address reaches the VMM. Init is not position-independent, so the address of a
 * static request fits 32 bits.
 */
#pragma once

#include "linux.h"

#ifdef __x86_64__

#define VMM_NEEDS "CONFIG_X86_IOPL_IOPERM"

enum { VMM_PORT = 0x600 };

static inline long permit_mailbox(bool allowed)
{
    return sys(ioperm, VMM_PORT, sizeof(uint32_t), allowed);
}

static inline void post(uint32_t address)
{
    __asm__ volatile("outl %0, %1" : : "a"(address), "d"((uint16_t)VMM_PORT) : "memory");
}

#else

#define VMM_NEEDS "CONFIG_DEVMEM, and no lockdown"
#define MEMORY_DEVICE "/.tprof/mem"

/* Aligned for any page size. */
enum { MAILBOX_ADDRESS = 0x09050000 };

static uint32_t *mailbox;

/* The mapping lasts through fork, and execve drops it by itself. */
static inline long permit_mailbox(bool allowed)
{
    enum { DEV_MEM = 1 << 8 | 1 };
    if (mailbox || !allowed)
        return 0;
    sys(mknodat, AT_FDCWD, MEMORY_DEVICE, S_IFCHR | 0600, DEV_MEM);
    int memory = open_at(AT_FDCWD, MEMORY_DEVICE, O_RDWR);
    long result = sys(mmap, NULL, sizeof *mailbox, PROT_READ_WRITE, MAP_SHARED, memory,
                      MAILBOX_ADDRESS / MMAP_OFFSET_UNIT);
    sys(close, memory);
    sys(unlinkat, AT_FDCWD, MEMORY_DEVICE);
    if (is_error(result))
        return result;
    mailbox = (uint32_t *)result;
    return 0;
}

/* KVM is told the register and size only of a single store with no write-back. */
static inline void post(uint32_t address)
{
    __asm__ volatile("str " WORD_OPERAND ", [%1]" : : "r"(address), "r"(mailbox) : "memory");
}

#endif
