/* Makes as many system calls as its argument says. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words)
{
    for (long left = count > 1 ? atol(words[1]) : 0; left > 0; left--)
        syscall(SYS_getppid);
}
