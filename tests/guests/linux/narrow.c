/* A 32-bit program that spends time both in its own code and in system calls. */

#include <unistd.h>

int main(void)
{
    for (int round = 0; round < 20000; round++) {
        for (volatile int turn = 0; turn < 200; turn++) {}
        getppid();
    }
    return 0;
}
