/* Points the slot of `rand` at its own PLT stub, which then spins until the alarm. For x86-64. */

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __attribute__((noipa)) void caller(void)
{
    rand();
    __asm__("");
}

static void finish(int signal)
{
    _exit(0);
}

/* What the instruction that has its distance `at` and ends with it points to. */
static char *target(char *at)
{
    int distance;
    memcpy(&distance, at, sizeof distance);
    return at + sizeof distance + distance;
}

int main(void)
{
    char *stub = target((char *)memchr(caller, 0xe8, 32) + 1), *jump = stub;
    while (memcmp(jump, "\xff\x25", 2))
        jump++;
    *(char **)target(jump + 2) = stub;
    signal(SIGALRM, finish);
    ualarm(1000 * SPIN_MS, 0);
    caller();
}
