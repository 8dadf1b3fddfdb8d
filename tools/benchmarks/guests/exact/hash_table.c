#include "workload.h"

enum { BITS = 18, SLOTS = 1 << BITS, LOOKUPS = 25000000 };

static struct {
    uint64_t key, count;
} table[SLOTS];

uint64_t workload(void)
{
    uint64_t state = 1, most = 0;
    for (int i = 0; i < LOOKUPS; i++) {
        uint64_t key = next_random(&state) % (SLOTS * 3 / 4) * 0x10001 + 1;
        uint64_t slot = (key ^ key >> 13) * 0x9e3779b97f4a7c15 >> (64 - BITS);
        while (table[slot].key && table[slot].key != key)
            slot = (slot + 1) % SLOTS;
        table[slot].key = key;
        if (++table[slot].count > most)
            most = table[slot].count;
    }
    return most;
}
