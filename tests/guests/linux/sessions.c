/* Calls getsid() and getpgid() as often as its argument says. The shell calls neither. */
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    for (int left = argc > 1 ? atoi(argv[1]) : 0; left > 0; left--) {
        getsid(0);
        getpgid(0);
    }
}
