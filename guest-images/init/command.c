/*
 * Runs the command, and relays its three streams between pipes and the VMM.
 *
 * Init's ends of the pipes never block, and one poll waits for all of them, so no stream can
 * hold up another. Input is fetched only while its pipe has room.
 */

#include "init.h"

#define BELL_DEVICE "/dev/ttyS1"

enum { POLLIN = 1, POLLOUT = 4 };
enum slot { INPUT, OUTPUT, ERRORS, BELL, CHILDREN, SLOTS };

/* Poll skips a slot whose descriptor is negative. */
static struct pollfd {
    int fd;
    short events, revents;
} slots[SLOTS];

static void close_slot(enum slot slot)
{
    sys(close, slots[slot].fd);
    slots[slot].fd = -1;
}

/* Empties a descriptor that only serves to wake us. */
static void discard(enum slot slot)
{
    char bytes[1024];
    while (sys(read, slots[slot].fd, bytes, sizeof bytes) > 0) {
    }
}

/* Opens the bell raw: each byte wakes us, and none is echoed. */
static int open_bell(void)
{
    enum { TCSETS = 0x5402, B115200 = 0010002, CS8 = 060, CREAD = 0200, CLOCAL = 04000, VMIN = 6 };
    static const struct {
        uint32_t input, output, control, local;
        uint8_t discipline, characters[19];
    } raw = {.control = B115200 | CS8 | CREAD | CLOCAL, .characters[VMIN] = 1};

    int bell = open_at(AT_FDCWD, BELL_DEVICE, O_RDWR | O_NOCTTY | O_NONBLOCK);
    long result = bell < 0 ? bell : sys(ioctl, bell, TCSETS, &raw);
    must(result, "set up", BELL_DEVICE " (it needs devtmpfs and two serial ports)");
    return bell;
}

/* Makes the pipe for a stream, keeps our end in its slot, and gives the command's end. */
static int make_pipe(enum slot slot)
{
    enum { F_SETFL = 4 };
    int ends[2];
    must(sys(pipe2, ends, O_CLOEXEC), "make", "a pipe");
    bool we_write = slot == INPUT;
    slots[slot] = (struct pollfd){.fd = ends[we_write], .events = we_write ? POLLOUT : POLLIN};
    sys(fcntl, slots[slot].fd, F_SETFL, O_NONBLOCK);
    return ends[!we_write];
}

static void block_signals(uint64_t signals)
{
    sys(rt_sigprocmask, SIG_SETMASK, &signals, NULL, sizeof signals);
}

static _Noreturn void become_command(const struct settings *settings, const int streams[3])
{
    for (int fd = 0; fd < 3; fd++)
        sys(dup3, streams[fd], fd);
    sys(setsid);
    block_signals(0);

    vmm_call(OP_STARTED, 0);
    vmm_permit(false);
    long result = sys(execve, settings->program, settings->arguments, settings->environment);

    uint32_t length = append(append(0, "tprof-vmm: the guest cannot run "), settings->program);
    sys(write, 2, request.data, append(append_error(length, result), "\n"));
    for (;;)
        sys(exit_group, result == -ENOENT ? 127 : 126);
}

static int start(const struct settings *settings)
{
    /* If the kernel found no console, the pipes would get the numbers that they are moved to. */
    int spare;
    do
        spare = must(open_at(AT_FDCWD, "/", O_RDONLY), "open", "/");
    while (spare < 3);
    sys(close, spare);

    const uint64_t child_signal = 1 << (SIGCHLD - 1), pipe_signal = 1 << (SIGPIPE - 1);
    block_signals(child_signal | pipe_signal);
    long children = sys(signalfd4, -1, &child_signal, sizeof child_signal, O_CLOEXEC | O_NONBLOCK);
    slots[CHILDREN] = (struct pollfd){.fd = must(children, "make", "a signalfd"), .events = POLLIN};
    slots[BELL] = (struct pollfd){.fd = open_bell(), .events = POLLIN};

    const int streams[3] = {make_pipe(INPUT), make_pipe(OUTPUT), make_pipe(ERRORS)};
    int command = must(sys(clone, SIGCHLD), "start", settings->program);
    if (command == 0)
        become_command(settings, streams);
    for (int fd = 0; fd < 3; fd++)
        sys(close, streams[fd]);
    return command;
}

/* The input pipe is ready: it has room, or has lost its reader. */
static void relay_input(void)
{
    static char pending[MOST_DATA];
    static int next, end;

    if (slots[INPUT].revents != POLLOUT)
        return close_slot(INPUT);
    if (next == end) {
        int length = vmm_read_stdin(sizeof pending);
        if (length == -EAGAIN) {
            slots[INPUT].events = 0;
            return;
        }
        if (length <= 0)
            return close_slot(INPUT);
        /* The request will carry output before the pipe has taken all of this. */
        for (next = end = 0; end < length; end++)
            pending[end] = request.data[end];
    }
    long written = sys(write, slots[INPUT].fd, pending + next, end - next);
    if (written >= 0)
        next += written;
    else if (written != -EAGAIN)
        close_slot(INPUT);
}

/* Passes on one read's worth, and gives its length. */
static long relay_output(enum slot slot)
{
    long length = sys(read, slots[slot].fd, request.data, sizeof request.data);
    if (length == -EAGAIN)
        return 0;
    if (length <= 0 || vmm_call(slot == OUTPUT ? OP_STDOUT : OP_STDERR, length) < 0) {
        close_slot(slot);
        return 0;
    }
    return length;
}

/* Reaps every dead child, orphans too. If the command is one, reports it and gives true. */
static bool reap(int command)
{
    int child, status;
    discard(CHILDREN);
    while ((child = sys(wait4, -1, &status, WNOHANG)) > 0) {
        if (child == command) {
            int signal = status & 0x7f;
            request.data[0] = signal ? 128 + signal : status >> 8;
            vmm_call(OP_EXITED, 1);
            return true;
        }
    }
    return false;
}

void run_command(const struct settings *settings)
{
    int command = start(settings);
    for (;;) {
        if (sys(ppoll, slots, SLOTS) <= 0)
            continue;
        if (slots[CHILDREN].revents && reap(command))
            break;
        if (slots[BELL].revents) {
            discard(BELL);
            slots[INPUT].events = POLLOUT;
        }
        if (slots[INPUT].revents)
            relay_input();
        for (enum slot slot = OUTPUT; slot <= ERRORS; slot++) {
            if (slots[slot].revents)
                relay_output(slot);
        }
    }

    /* What the command left running would refill the pipes, and change files as they are copied. */
    sys(kill, -1, SIGKILL);
    for (enum slot slot = OUTPUT; slot <= ERRORS; slot++) {
        while (relay_output(slot)) {
        }
    }
}
