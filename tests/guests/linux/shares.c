/* Prints its pid, then works 3:1 in heavy() and light() until it is killed. */
#include <stdio.h>
#include <unistd.h>

#define SPIN(count) for (long i = 0; i < (count); i++) __asm__ volatile("nop")

__attribute__((noipa, aligned(64))) void heavy(void)
{
    SPIN(300000);
}

__attribute__((noipa, aligned(64))) void light(void)
{
    SPIN(100000);
}

__attribute__((noipa)) void one_round(void)
{
    heavy();
    light();
    __asm__ volatile("");
}

int main(int argc, char **argv)
{
    (void)argc;
    printf("%s %d\n", argv[0], getpid());
    fflush(stdout);
    for (;;)
        one_round();
}
