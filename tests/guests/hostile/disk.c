/* Abuses the first disk, on the PCI transport (Virtio 1.2, 4.1.4.3). */
#include "queue.h"

#define BAR 0xe0000000ul
#define REGISTER(type, offset) (*(volatile type *)(BAR + (offset)))

static void configure(uint8_t offset, uint32_t value)
{
    outl(1u << 31 | 1 << 11 | offset, 0xcf8);
    outl(value, 0xcfc);
}

static void start(uint16_t size)
{
    configure(0x04, 6);
    configure(0x10, BAR);
    REGISTER(uint8_t, 20) = 0;
    REGISTER(uint32_t, 8) = 1;
    REGISTER(uint32_t, 12) = 1;
    REGISTER(uint16_t, 24) = size;
    REGISTER(uint16_t, 26) = draw() % 3;
    REGISTER(uint64_t, 32) = (uintptr_t)table;
    REGISTER(uint64_t, 40) = (uintptr_t)&available;
    REGISTER(uint64_t, 48) = (uintptr_t)used;
    REGISTER(uint16_t, 28) = 1;
    REGISTER(uint8_t, 20) = 15;
}

static void notify(void)
{
    REGISTER(uint16_t, 0x100) = 0;
}

static void abuse_registers(void)
{
    static const uint16_t parts[] = {0, 0x200, 0x300, 0x1000, 0x1800};
    for (unsigned i = 0; i < 32; i++) {
        poke(BAR + ANY_OF(parts) + draw() % 64, draw(), odd_number());
        configure(i % 2 ? 0x40 : draw(), draw());
    }
    /* The interrupts go to APICs that do not exist: one that did could be told to reset us. */
    configure(0x04, 6);
    configure(0x10, BAR);
    for (unsigned entry = 0x1000; entry < 0x1020; entry += 16) {
        REGISTER(uint64_t, entry) = 0xfee10000 | (draw() & 0xf000);
        REGISTER(uint64_t, entry + 8) = (uint32_t)draw();
    }
    configure(0x40, 1u << 31);
}

int main(void)
{
    for_ever(ABUSE);
}
