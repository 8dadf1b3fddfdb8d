/* Prints how many million instructions a second the kernel runs for some warm system calls, by the
 * guest's own counter. */

#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SECONDS = 3 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int use_a_file(void)
{
    static char bytes[256];
    struct stat status;
    int file = open("/tmp/file", O_RDWR | O_CREAT, 0600);
    return write(file, bytes, sizeof bytes) < 0 || pread(file, bytes, sizeof bytes, 0) < 0 ||
           fstat(file, &status) || close(file);
}

int main(void)
{
    struct perf_event_attr attr = {
        .size = sizeof attr, .config = PERF_COUNT_HW_INSTRUCTIONS, .disabled = 1, .exclude_user = 1};
    int counter = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    uint64_t count;
    if (counter < 0 || use_a_file())
        return 1;
    double start = now();
    ioctl(counter, PERF_EVENT_IOC_ENABLE);
    while (now() < start + SECONDS)
        for (int i = 0; i < 4; i++)
            if (use_a_file())
                return 1;
    ioctl(counter, PERF_EVENT_IOC_DISABLE);
    double seconds = now() - start;
    if (read(counter, &count, sizeof count) != sizeof count)
        return 1;
    printf("%f\n", count / seconds / 1e6);
}
