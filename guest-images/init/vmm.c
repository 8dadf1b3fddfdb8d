/* Calls to the VMM. src/protocol.rs describes them. */

#include "init.h"
#include "mailbox.h"

_Alignas(SMALLEST_PAGE) struct request request;

long vmm_permit(bool allowed)
{
    return permit_mailbox(allowed);
}

void vmm_connect(void)
{
    enum { MCL_CURRENT = 1 };
    if (vmm_permit(true) < 0) {
        /* The console is the only way out, and init's exit is a panic that shows it. */
        static const char text[] = "tprof-vmm: init needs a kernel with " VMM_NEEDS "\n";
        sys(write, 2, text, sizeof text - 1);
        sys(exit_group, 1);
    }
    sys(mlockall, MCL_CURRENT);
}

/* Writes to each page in the request's first `size` bytes: it is then present, and ours alone. */
static void touch(size_t size)
{
    volatile char *bytes = (volatile char *)&request;
    for (size_t at = 0; at < size; at += SMALLEST_PAGE)
        bytes[at] = bytes[at];
}

/*
 * Another CPU could migrate a page, locked or not, between the VMM's finding it and writing to it.
 * But a page stays where it is while a pipe refers to it, so these pipes are never read.
 */
void vmm_pin_request(void)
{
    struct {
        char *start;
        size_t length;
    } rest = {(char *)&request, sizeof request};

    touch(sizeof request);
    for (int ends[2]; rest.length && sys(pipe2, ends, O_CLOEXEC) == 0;) {
        long taken = sys(vmsplice, ends[1], &rest, 1);
        if (taken <= 0)
            return;
        rest.start += taken;
        rest.length -= taken;
    }
}

/*
 * The VMM cannot take a page fault for us, so every page that it will use is touched first. If the
 * kernel unmaps one in between, the VMM leaves the result alone and the call is made again.
 */
static int call(enum op op, uint32_t length, uint32_t reply_room)
{
    enum { UNANSWERED = INT32_MIN, MAX_TRIES = 1000 };
    if (!++request.serial)
        request.serial++;

    for (int tries = 0; tries < MAX_TRIES; tries++) {
        touch(offsetof(struct request, data) + (length > reply_room ? length : reply_room));
        request.op = op;
        request.length = length;
        request.result = UNANSWERED;
        post((uintptr_t)&request);
        if (request.result != UNANSWERED)
            return request.result;
    }
    power_off();
}

int vmm_call(enum op op, uint32_t length)
{
    return call(op, length, 0);
}

int vmm_read_stdin(uint32_t most)
{
    __builtin_memcpy(request.data, &most, sizeof most);
    return call(OP_READ_STDIN, sizeof most, most);
}

uint32_t append(uint32_t length, const char *text)
{
    while (*text && length < MAX_DATA)
        request.data[length++] = *text++;
    return length;
}

uint32_t append_error(uint32_t length, long result)
{
    static const char *const meanings[] = {
        [1] = "Operation not permitted",
        [2] = "No such file or directory",
        [5] = "Input/output error",
        [7] = "Argument list too long",
        [8] = "Exec format error",
        [11] = "Resource temporarily unavailable",
        [12] = "Out of memory; raise --memory",
        [13] = "Permission denied",
        [16] = "Device or resource busy",
        [17] = "File exists",
        [19] = "No such device in this kernel",
        [20] = "Not a directory",
        [21] = "Is a directory",
        [22] = "Invalid argument",
        [28] = "No space left; raise --memory",
        [38] = "System call not in this kernel",
        [40] = "Too many levels of symbolic links",
    };
    size_t error = -result;
    length = append(length, ": ");
    if (error < sizeof meanings / sizeof *meanings && meanings[error])
        return append(length, meanings[error]);

    char digits[sizeof "4095"] = "", *first = digits + sizeof digits - 1;
    for (; error; error /= 10)
        *--first = '0' + error % 10;
    return append(append(length, "error "), first);
}

long must(long result, const char *action, const char *object)
{
    if (!is_error(result))
        return result;
    uint32_t length = append(append(append(append(0, "cannot "), action), " "), object);
    fail(append_error(length, result));
}

void fail(uint32_t length)
{
    vmm_call(OP_FAILED, length);
    power_off();
}

void power_off(void)
{
    enum { MAGIC1 = 0xfee1dead, MAGIC2 = 0x28121969, POWER_OFF = 0x4321fedc };
    /* In the child that becomes the command, exiting is enough. */
    if (sys(getpid) == 1)
        sys(reboot, MAGIC1, MAGIC2, POWER_OFF);
    for (;;)
        sys(exit_group, 1);
}
