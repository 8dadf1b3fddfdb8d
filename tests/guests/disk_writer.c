/* Writes the last sector of the second disk for ever, and heeds no status (Virtio 1.2, 4.1.4.3). */
#include "runtime.h"

#define BAR 0xe0100000ul
#define REGISTER(type, offset) (*(volatile type *)(BAR + (offset)))

enum { SLOT = 2, SECTORS = 1 << 21, QUEUE_SIZE = 4, NEXT = 1, WRITABLE = 2, WRITE = 1 };

static const uint64_t header[2] = {WRITE, SECTORS - 1};
static char data[512], status;

static _Alignas(16) const struct {
    const void *buffer;
    uint32_t length;
    uint16_t flags, next;
} table[QUEUE_SIZE] = {
    {header, sizeof header, NEXT, 1},
    {data, sizeof data, NEXT, 2},
    {&status, 1, WRITABLE, 0},
};

/* The ring's entries stay 0, so each request is the chain that starts there. */
static volatile _Alignas(4) struct {
    uint16_t flags, index, ring[QUEUE_SIZE];
} available;

static _Alignas(4) char used[8 + 8 * QUEUE_SIZE];

static void configure(uint8_t offset, uint32_t value)
{
    outl(1u << 31 | SLOT << 11 | offset, 0xcf8);
    outl(value, 0xcfc);
}

int main(void)
{
    configure(0x10, BAR);
    configure(0x04, 6);
    /* VERSION_1, the queue, and DRIVER_OK. */
    REGISTER(uint32_t, 8) = 1;
    REGISTER(uint32_t, 12) = 1;
    REGISTER(uint16_t, 24) = QUEUE_SIZE;
    REGISTER(uint64_t, 32) = (uintptr_t)table;
    REGISTER(uint64_t, 40) = (uintptr_t)&available;
    REGISTER(uint64_t, 48) = (uintptr_t)used;
    REGISTER(uint16_t, 28) = 1;
    REGISTER(uint8_t, 20) = 15;
    print("writing\n");
    for (;;) {
        available.index++;
        REGISTER(uint16_t, 0x100) = 0;
    }
}
