/* Prints a line, and never ends. */
#include "runtime.h"

int main(void)
{
    print("running\n");
    for (;;)
        __asm__ volatile("");
}
