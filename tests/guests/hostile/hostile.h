/*
 * A guest that misbehaves for ever, in the way that -DABUSE=FUNCTION names. It prints MARK after
 * each round, so that a test can tell how much the VMM has borne.
 */
#pragma once

#include "runtime.h"

#define MARK "@"
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define ANY_OF(array) ((array)[draw() % LENGTH(array)])

/* Marsaglia's xorshift64. */
static inline uint64_t draw(void)
{
    static uint64_t state = 88172645463325252;
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

/* Small, huge, just below zero or one bit: a plain draw would hardly ever mean anything. */
static inline uint64_t odd_number(void)
{
    uint64_t bits = draw(), shift = bits >> 2 & 63;
    switch (bits & 3) {
    case 0:
        return bits >> 56;
    case 1:
        return bits >> shift;
    case 2:
        return -(bits >> 58);
    default:
        return 1ull << shift;
    }
}

/* Reads and writes 1, 2, 4 or 8 bytes. */
static inline void poke(uintptr_t address, unsigned log_size, uint64_t value)
{
#define POKE(type) ((void)*(volatile type *)address, *(volatile type *)address = value)
    switch (log_size & 3) {
    case 0:
        POKE(uint8_t);
        break;
    case 1:
        POKE(uint16_t);
        break;
    case 2:
        POKE(uint32_t);
        break;
    default:
        POKE(uint64_t);
    }
}

static inline _Noreturn void for_ever(void (*round)(void))
{
    for (;;) {
        round();
        print(MARK);
    }
}
