/* A block device's queue, whatever its transport (Virtio 1.2, 2.7 and 5.2.6). */
#pragma once

#include "hostile.h"

enum { QUEUE_SIZE = 256 };
enum { NEXT = 1, WRITABLE = 2, INDIRECT = 4 };
enum { READ, WRITE };

static volatile _Alignas(16) struct descriptor {
    uint64_t address;
    uint32_t length;
    uint16_t flags, next;
} table[QUEUE_SIZE];

static volatile _Alignas(4) struct {
    uint16_t flags, index, ring[QUEUE_SIZE];
} available;

static volatile _Alignas(4) uint16_t used[4 + 4 * QUEUE_SIZE];
static volatile uint64_t header[2];
static volatile char data[65536], status;

/* The transport's part. `start` resets the device, and gives it a queue of this size. */
static void start(uint16_t size);
static void notify(void);
static void abuse_registers(void);

static void describe(unsigned index, const volatile void *buffer, uint32_t length, uint16_t flags)
{
    table[index] = (struct descriptor){(uintptr_t)buffer, length, flags, index + 1};
}

/* The ring's entries stay 0, so each request is the chain that starts there. */
static void offer(uint16_t count)
{
    available.index += count;
    __asm__ volatile("" : : : "memory");
    notify();
}

/* The device may write wherever a chain points, so none is changed while it may be in use. */
static void await_all(void)
{
    while (used[1] != available.index) {
    }
}

static void restart(uint16_t size)
{
    start(0);
    available.index = used[1] = 0;
    start(size);
}

static void prepare(uint64_t kind, uint64_t sector)
{
    header[0] = kind;
    header[1] = sector;
    status = -1;
    describe(0, header, sizeof header, NEXT);
    describe(1, data, 512, kind == WRITE ? NEXT : NEXT | WRITABLE);
    describe(2, &status, 1, WRITABLE);
}

static void spoil(volatile struct descriptor *it)
{
    switch (draw() % 5) {
    case 0:
        /* Never in our own RAM, where the device would rightly write over us. */
        it->address = odd_number() | 1ull << 32;
        break;
    case 1:
        it->length = draw() % 2 ? odd_number() | 1u << 31 : 0;
        break;
    case 2:
        it->flags = draw() % 4;
        it->next = draw() % 2 ? draw() % 3 : odd_number();
        break;
    case 3:
        *it = (struct descriptor){(uintptr_t)table, odd_number() << 4, INDIRECT, 0};
        break;
    default:
        header[draw() % 2] = odd_number();
    }
}

/* Ends the run with status 1 unless the disk works again after a reset. */
void malformed_requests(void)
{
    for (unsigned i = 0; i < 4; i++) {
        uint16_t size = i % 2 ? odd_number() : QUEUE_SIZE;
        restart(size);
        for (unsigned j = 0; j < 8; j++) {
            prepare(draw() % 2, draw() % 4);
            spoil(&table[draw() % 3]);
            offer(j == 7 ? odd_number() : 1);
            if (j < 7 && size && size <= QUEUE_SIZE && !(size & (size - 1)))
                await_all();
        }
    }
    restart(QUEUE_SIZE);
    abuse_registers();

    restart(QUEUE_SIZE);
    data[0] = 1;
    prepare(WRITE, 0);
    offer(1);
    await_all();
    if (status != 0)
        exit_guest(1);
}

/* A full queue of the largest writes: 4 GiB for one notification. */
void endless_requests(void)
{
    restart(QUEUE_SIZE);
    prepare(WRITE, 0);
    for (unsigned i = 1; i < QUEUE_SIZE - 1; i++)
        describe(i, data, sizeof data, NEXT);
    describe(QUEUE_SIZE - 1, &status, 1, WRITABLE);
    offer(QUEUE_SIZE);
    await_all();
}

/* A full queue of chains that go round the largest indirect table. */
void looping_requests(void)
{
    restart(QUEUE_SIZE);
    describe(0, &table[1], 65535 * sizeof *table, INDIRECT);
    table[1] = (struct descriptor){(uintptr_t)data, 1, NEXT | WRITABLE, 0};
    offer(QUEUE_SIZE);
    await_all();
}
