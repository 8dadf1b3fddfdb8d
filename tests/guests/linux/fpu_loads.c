/* For over two seconds, loads the x87 state and leaves the guest by turns, in two processes. */

#include <cpuid.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int main(void)
{
    static _Alignas(16) char state[512];
    int status = 0;
    pid_t child = fork();
    __asm__ volatile("fxsave %0" : "=m"(state));
    for (time_t end = time(NULL) + 3; time(NULL) < end;) {
        unsigned a, b, c, d;
        for (int i = 0; i < 200; i++)
            __asm__ volatile("fxrstor %0" : : "m"(state));
        __cpuid(1, a, b, c, d);
    }
    return child < 0 || (child > 0 && (wait(&status) < 0 || status != 0));
}
