/*
 * Passes the kernel's log and its taint flags on to the VMM.
 *
 * The console will not do: when it is quiet it drops warnings, and it does not show who wrote a
 * line. Each record of /dev/kmsg has a facility, and only the kernel's own have facility 0.
 */

#include "init.h"

#define LOG_DEVICE "/.tprof/kmsg"
#define OWN_PROC "/.tprof/proc"

static int log = -1, taint = -1;

/* Both are opened by paths of our own, which need no root and which no command can take away. */
int open_log(void)
{
    enum { DEV_KMSG = 1 << 8 | 11 };
    sys(mknodat, AT_FDCWD, LOG_DEVICE, S_IFCHR | 0600, DEV_KMSG);
    log = open_at(AT_FDCWD, LOG_DEVICE, O_RDONLY | O_NONBLOCK);
    sys(unlinkat, AT_FDCWD, LOG_DEVICE);

    sys(mkdirat, AT_FDCWD, OWN_PROC, 0700);
    sys(mount, "proc", OWN_PROC, "proc");
    taint = open_at(AT_FDCWD, OWN_PROC "/sys/kernel/tainted", O_RDONLY);
    sys(umount2, OWN_PROC, MNT_DETACH);
    sys(unlinkat, AT_FDCWD, OWN_PROC, AT_REMOVEDIR);
    return log;
}

bool relay_log(void)
{
    /* A read gives one whole record. It fails once with EPIPE if records were overwritten. */
    enum { LONGEST_RECORD = 8192, OVERWRITTEN = -32 };
    uint32_t length = 0;
    long result;
    do {
        result = sys(read, log, request.data + length, LONGEST_RECORD);
        length += result > 0 ? result : 0;
    } while ((result > 0 || result == OVERWRITTEN) && length <= MAX_DATA - LONGEST_RECORD);
    if (length)
        vmm_call(OP_LOG, length);
    return result > 0;
}

void flush_log(void)
{
    /* A kernel can write its log as fast as we read it. */
    enum { MAX_REQUESTS = 256 };
    for (int sent = 0; sent < MAX_REQUESTS && relay_log(); sent++) {
    }
}

void report_taint(void)
{
    long length = sys(pread64, taint, request.data, MAX_DATA);
    if (length > 0)
        vmm_call(OP_TAINT, length);
}
