/* Sleeps for a moment, and so leaves the CPUs to whatever else wants them. */

#include <unistd.h>

int main(void)
{
    return usleep(300000);
}
