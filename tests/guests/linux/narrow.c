/* A 32-bit program that spends time both in its own code and in system calls. */

#include <unistd.h>

#include "spin.h"

static __attribute__((noipa)) void middle(void)
{
    FOR_A_WHILE inner_spin(TURNS);
    FOR_A_WHILE for (int turn = 0; turn < 100; turn++) getppid();
}

int main(void)
{
    middle();
    return 0;
}
