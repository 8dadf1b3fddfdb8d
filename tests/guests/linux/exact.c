/* Counts a loop of 10,000 user instructions three times, and prints the counts. */
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .config = PERF_COUNT_HW_INSTRUCTIONS,
        .disabled = 1,
        .exclude_kernel = 1,
    };
    int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    for (int run = 0; run < 3; run++) {
        uint64_t count;
        ioctl(event, PERF_EVENT_IOC_RESET, 0);
        ioctl(event, PERF_EVENT_IOC_ENABLE, 0);
        __asm__ volatile("mov $3333, %%ecx; 1: nop; dec %%ecx; jnz 1b" : : : "rcx");
        ioctl(event, PERF_EVENT_IOC_DISABLE, 0);
        if (read(event, &count, sizeof count) != sizeof count)
            return 1;
        printf("%lu\n", count);
    }
}
