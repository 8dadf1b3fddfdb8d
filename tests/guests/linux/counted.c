/* Counts the user-mode instructions of a loop that has 20,000,000 of them, on 32-bit Arm. */
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    struct perf_event_attr attr = {
        .size = sizeof attr, .config = PERF_COUNT_HW_INSTRUCTIONS, .exclude_kernel = 1};
    int fd = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    unsigned long turns = 10000000;
    uint64_t count;
    __asm__ volatile("1: subs %0, %0, #1; bne 1b" : "+r"(turns) : : "cc");
    if (read(fd, &count, sizeof count) < 0) {
        perror("no counter to read");
        return 1;
    }
    printf("instructions: %llu\n", (unsigned long long)count);
    return 0;
}
