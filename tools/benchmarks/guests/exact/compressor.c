/* Finds repeats in made-up text, by chains of places with the same three bytes. */

#include "workload.h"

enum { LENGTH = 1 << 22, WINDOW = 1 << 15, HASHES = 1 << 14, WORDS = 3000, TRIES = 16 };

static uint8_t text[LENGTH + 300];
static uint32_t newest[HASHES], earlier[WINDOW];

static void write_text(void)
{
    uint64_t state = 1;
    for (uint32_t at = 0; at < LENGTH; text[at++] = ' ') {
        uint64_t word = next_random(&state) % WORDS * (next_random(&state) % WORDS) / WORDS + 1;
        for (int letters = 2 + word % 7; letters > 0; letters--)
            text[at++] = 'a' + next_random(&word) % 26;
    }
}

static uint32_t longest_match(uint32_t at, uint32_t from)
{
    uint32_t longest = 0;
    for (int tries = TRIES; tries > 0 && from && at - from < WINDOW; tries--) {
        uint32_t length = 0;
        while (length < 258 && text[from + length] == text[at + length])
            length++;
        longest = length > longest ? length : longest;
        from = earlier[from % WINDOW];
    }
    return longest;
}

uint64_t workload(void)
{
    uint64_t matched = 0;
    write_text();
    for (uint32_t at = 1; at < LENGTH; at++) {
        uint32_t hash = (text[at] << 9 ^ text[at + 1] << 4 ^ text[at + 2]) % HASHES;
        matched += longest_match(at, newest[hash]);
        earlier[at % WINDOW] = newest[hash];
        newest[hash] = at;
    }
    return matched;
}
