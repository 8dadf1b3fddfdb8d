/* shares ROUNDS: prints its pid, then works three parts in heavy() for each one in light(). */
#include <stdio.h>
#include <stdlib.h>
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
    printf("%s %d\n", argv[0], getpid());
    for (int rounds = argc > 1 ? atoi(argv[1]) : 0; rounds > 0; rounds--)
        one_round();
    return 0;
}
