/*
 * Times exits from the inside. -DMEASURE= names one of the functions below. Each prints TSC ticks,
 * a figure a line, of which the benchmark takes the median.
 */

#include "runtime.h"

enum { CTL0 = 0xc0010200, CTR0, KERNEL_AND_USER = 3 << 16, ENABLE = 1 << 22 };
enum { CYCLES = 0x76, INSTRUCTIONS = 0xc0 };
enum { WANT_SAMPLES = 0x80 };
enum { FIGURES = 101, BATCH = 50 };

static uint64_t figures[FIGURES];

/* A driver's reads and writes of a counter that is running. */
void accesses(void)
{
    wrmsr(CTL0, ENABLE | KERNEL_AND_USER | CYCLES);
    for (int i = 0; i < FIGURES; i++) {
        uint64_t start = rdtsc();
        __asm__ volatile(".rept %c0; rdmsr; wrmsr; .endr" : : "i"(BATCH / 2), "c"(CTR0) : "rax", "rdx");
        figures[i] = (rdtsc() - start) / BATCH;
    }
}

/* A call, a return, a load, a store, a branch and five instructions of arithmetic. */
void steps(void)
{
    wrmsr(CTL0, ENABLE | KERNEL_AND_USER | INSTRUCTIONS);
    for (int i = 0; i < FIGURES; i++) {
        uint64_t start = rdtsc(), rounds = BATCH / 10, word = 0;
        __asm__ volatile("jmp 1f; 2: ret\n"
                         "1: call 2b; mov %1, %%rax; add $3, %%rax; shl %%rax; xor %0, %%rax\n"
                         "   inc %%rax; mov %%rax, %1; dec %0; jnz 1b"
                         : "+r"(rounds), "+m"(word)
                         :
                         : "rax");
        figures[i] = (rdtsc() - start) / BATCH;
    }
    wrmsr(CTL0, 0);
}

/* The time that goes missing from a loop that only reads the clock. */
void gaps(void)
{
    uint64_t usual = UINT64_MAX;
    outb(0, WANT_SAMPLES);
    for (int found = -1000; found < FIGURES;) {
        uint64_t start = rdtsc(), now;
        __asm__ volatile(".rept 20; nop; .endr");
        now = rdtsc() - start;
        if (found < 0)
            usual = now < usual ? now : usual, found++;
        else if (now > usual + usual / 2 + 4000)
            figures[found++] = now - usual;
    }
}

int main(void)
{
    MEASURE();
    for (int i = 0; i < FIGURES; i++) {
        print_u64(figures[i]);
        print("\n");
    }
    return 0;
}
