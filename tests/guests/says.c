/* Prints -DTEXT, and then does -DEND: one of the functions here, or exit_guest(N). */
#include "runtime.h"

void halt(void)
{
    for (;;)
        __asm__ volatile("cli; hlt");
}

void spin(void)
{
    for (;;)
        __asm__ volatile("");
}

int main(void)
{
    print(TEXT);
    END;
    return 1;
}
