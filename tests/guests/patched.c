/*
 * Spins in warm_up(), patches patched(), and spins in that. Both lie in one page, so a profiler
 * has seen the page before the patch.
 */
#include "runtime.h"

extern volatile uint8_t patch_site[5];

__attribute__((noipa, aligned(4096))) void warm_up(uint64_t end)
{
    while (rdtsc() < end) {
    }
}

__attribute__((noipa)) void patched(uint64_t end)
{
    __asm__ volatile("patch_site: call warm_up");
    while (rdtsc() < end) {
    }
}

int main(void)
{
    static const uint8_t nop[] = {0x0f, 0x1f, 0x44, 0x00, 0x00};
    const uint64_t span = (uint64_t)tsc_khz() * 400;
    warm_up(rdtsc() + span);
    for (unsigned i = 0; i < sizeof nop; i++)
        patch_site[i] = nop[i];
    patched(rdtsc() + span);
    return 0;
}
