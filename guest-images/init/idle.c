/*
 * Waits for the kernel to finish its boot.
 *
 * Linux starts init while some of its own start-up still runs in threads: self-tests, work items,
 * RCU callbacks. Init's mounts and the command's execve leave more. Which work it is differs from
 * kernel to kernel, so the scheduler's totals are watched instead of any one task.
 */

#include "init.h"

/* Longer than RCU's thread sleeps during a grace period, which is two ticks at 100 Hz. */
enum { NAP_MS = 20 };
/* Going to sleep and waking up. */
enum { OWN_SWITCHES = 2 };
/* A task that is always runnable may never end. One that only wakes often is most likely a poll. */
enum { MAX_BUSY_NAPS = 10000 / NAP_MS, MAX_DISTURBED_NAPS = 500 / NAP_MS };

struct activity {
    uint32_t switches, runnable;
};

/* The number that follows `label` in `text`, or 0. */
static uint32_t number_after(const char *text, const char *label)
{
    while (*text && !starts_with(text, label))
        text++;
    uint32_t number = 0;
    for (text += *text ? length_of(label) : 0; *text >= '0' && *text <= '9'; text++)
        number = number * 10 + *text - '0';
    return number;
}

static struct activity read_activity(int stat)
{
    long length = sys(pread64, stat, request.data, MAX_DATA - 1);
    request.data[length < 0 ? 0 : length] = '\0';
    return (struct activity){.switches = number_after(request.data, "\nctxt "),
                             .runnable = number_after(request.data, "\nprocs_running ")};
}

bool wait_until_idle(void)
{
    /* It is never closed, since that would leave RCU a callback. */
    int stat = open_at(AT_FDCWD, "/proc/stat", O_RDONLY);
    struct activity now = read_activity(stat);
    for (int busy = 0, disturbed = 0; busy < MAX_BUSY_NAPS;) {
        struct activity before = now;
        struct timespec nap = {.nanoseconds = NAP_MS * 1000000};
        sys(ppoll, NULL, 0, &nap);
        now = read_activity(stat);
        if (now.runnable > 1)
            busy++;
        else if (now.switches - before.switches <= OWN_SWITCHES)
            return true;
        else if (++disturbed == MAX_DISTURBED_NAPS)
            return true;
    }
    return false;
}
