/* Reads /dev/zero under each of the kernel's tracers in turn, and takes the tracer's name meanwhile.
 * FPROBE and OPTIMIZE say whether the kernel has fprobes, and can optimize a kprobe. */

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static bool try_to_put(const char *file, const char *text)
{
    int fd = open(file, O_WRONLY | (strstr(file, "_events") ? O_APPEND : 0));
    bool is_written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    close(fd);
    return is_written;
}

static void put(const char *file, const char *text)
{
    if (!try_to_put(file, text)) {
        perror(file);
        exit(1);
    }
}

__attribute__((noipa)) static void read_as(const char *name)
{
    int zero = open("/dev/zero", O_RDONLY);
    char byte;
    prctl(PR_SET_NAME, name);
    for (int left = READS; left > 0 && read(zero, &byte, 1) == 1; left--) {}
    prctl(PR_SET_NAME, "tracers");
    close(zero);
}

static bool is_optimized(void)
{
    char list[4096] = "";
    int fd = open("/sys/kernel/debug/kprobes/list", O_RDONLY);
    while (read(fd, list + strlen(list), sizeof(list) - 1 - strlen(list)) > 0) {}
    close(fd);
    return strstr(list, "[OPTIMIZED]");
}

/* Past the call of ftrace, so that the probe displaces an instruction. */
static void probe_within_vfs_read(void)
{
    for (int offset = 16; offset < 96; offset++) {
        char line[64];
        sprintf(line, "p:within vfs_read+%d", offset);
        if (!try_to_put("kprobe_events", line))
            continue;
        put("events/kprobes/within/enable", "1");
        if (!OPTIMIZE || is_optimized())
            return;
        put("events/kprobes/within/enable", "0");
        put("kprobe_events", "-:within");
    }
    exit(2);
}

int main(void)
{
    if (chdir("/sys/kernel/tracing"))
        return 1;

    put("kprobe_events", "r:back vfs_read");
    put("events/kprobes/back/enable", "1");
    read_as("kretprobe");
    put("set_ftrace_filter", "vfs_read read_zero ");
    put("current_tracer", "function_graph");
    read_as("both");
    put("events/kprobes/back/enable", "0");
    read_as("graph");
    put("current_tracer", "function");
    read_as("function");
    put("current_tracer", "nop");

    if (FPROBE) {
        put("dynamic_events", "f:back2 vfs_read%return");
        put("events/fprobes/back2/enable", "1");
        read_as("fprobe");
        put("events/fprobes/back2/enable", "0");
    }

    probe_within_vfs_read();
    if (OPTIMIZE) {
        /* The kernel patches the jump in a few ticks later. */
        sleep(1);
        read_as("optimized");
        put("/proc/sys/debug/kprobes-optimization", "0");
    }
    read_as("kprobe");
    return 0;
}
