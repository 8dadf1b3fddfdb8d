/*
 * Runs the command, and relays its three streams between pipes, or a terminal, and the VMM.
 *
 * Init's ends of the pipes never block, and one poll waits for all of them, so no stream can
 * hold up another. Input is fetched only while its pipe has room.
 *
 * The profile is to hold none of our own preparations. So the command is stopped by ptrace as its
 * execve returns, and is let go only when all else is done.
 */

#include "init.h"

#define DOORBELL_DEVICE "/dev/ttyS1"

enum { PTRACE_TRACEME = 0, PTRACE_DETACH = 17 };
enum { SIGTRAP = 5, SIGTERM = 15, SIGCONT = 18, SIGSTOP = 19 };
enum { WSTOPPED = 2, WEXITED = 4, WNOWAIT = 0x1000000, CLD_EXITED = 1, CLD_TRAPPED = 4 };
enum slot { INPUT, OUTPUT, ERRORS, END_OF_INPUT, DOORBELL, CHILDREN, LOG, SLOTS };

/* Poll skips a slot whose descriptor is negative. */
static struct pollfd slots[SLOTS];
/* If so, INPUT and OUTPUT are both its master, and ERRORS is not used. */
static bool has_terminal;
static bool is_input_mid_line;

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

/* Opens the doorbell raw: each byte wakes us, and none is echoed. */
static int open_doorbell(void)
{
    enum { B115200 = 0010002, CS8 = 060, CREAD = 0200, CLOCAL = 04000, VMIN = 6 };
    static const struct termios raw = {.control = B115200 | CS8 | CREAD | CLOCAL,
                                       .characters[VMIN] = 1};

    int doorbell = open_at(AT_FDCWD, DOORBELL_DEVICE, O_RDWR | O_NOCTTY | O_NONBLOCK);
    long result = doorbell < 0 ? doorbell : sys(ioctl, doorbell, TCSETS, &raw);
    must(result, "set up", DOORBELL_DEVICE " (it needs devtmpfs and two serial ports)");
    return doorbell;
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

/* The same for all three streams at once. */
static int make_terminal(bool echoes)
{
    enum { F_DUPFD_CLOEXEC = 1030 };
    int ends[2];
    open_terminal(echoes, ends);
    slots[OUTPUT] = (struct pollfd){.fd = ends[0], .events = POLLIN};
    slots[INPUT] = (struct pollfd){.fd = sys(fcntl, ends[0], F_DUPFD_CLOEXEC), .events = POLLOUT};
    return ends[1];
}

static void block_signals(uint64_t signals)
{
    sys(rt_sigprocmask, SIG_SETMASK, &signals, NULL, sizeof signals);
}

static _Noreturn void become_command(const struct settings *settings, const int streams[3])
{
    enum { TIOCSCTTY = 0x540e };
    for (int fd = 0; fd < 3; fd++)
        sys(dup3, streams[fd], fd);
    sys(setsid);
    if (has_terminal)
        sys(ioctl, 0, TIOCSCTTY);
    block_signals(0);

    vmm_permit(false);
    if (sys(ptrace, PTRACE_TRACEME) < 0)
        sys(kill, sys(getpid), SIGSTOP);
    long result = sys(execve, settings->program, settings->arguments, settings->environment);

    uint32_t length = append(append(0, "tprof-vmm: the guest cannot run "), settings->program);
    sys(write, 2, request.data, append(append_error(length, result), "\n"));
    for (;;)
        sys(exit_group, result == -ENOENT ? 127 : 126);
}

static int load(const struct settings *settings)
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
    slots[DOORBELL] = (struct pollfd){.fd = open_doorbell(), .events = POLLIN};

    int streams[3], terminal = has_terminal ? make_terminal(settings->terminal_echoes) : -1;
    for (enum slot slot = INPUT; slot <= ERRORS; slot++)
        streams[slot] = has_terminal ? terminal : make_pipe(slot);
    int command = must(sys(clone, SIGCHLD), "start", settings->program);
    if (command == 0)
        become_command(settings, streams);
    /* Its ends stay open here too, or its exit would wake us once for each. */
    return command;
}

/* The input pipe has room. */
static void relay_input(void)
{
    static char pending[MAX_DATA];
    static int next, end;

    if (next == end) {
        int length = vmm_read_stdin(sizeof pending);
        if (length == -EAGAIN) {
            slots[INPUT].events = 0;
            return;
        }
        if (length <= 0) {
            if (has_terminal)
                slots[END_OF_INPUT] = (struct pollfd){start_end_of_input_timer(), POLLIN, 0};
            return close_slot(INPUT);
        }
        /* The request will carry output before the pipe has taken all of this. */
        for (next = end = 0; end < length; end++)
            pending[end] = request.data[end];
        is_input_mid_line = pending[end - 1] != '\n' && pending[end - 1] != '\r';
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
        /* With its master closed, the terminal hangs up. */
        if (has_terminal)
            close_slot(INPUT);
        return 0;
    }
    return length;
}

/* Moves the bytes that the last poll found ready. */
static void relay(void)
{
    if (slots[DOORBELL].revents) {
        discard(DOORBELL);
        slots[INPUT].events = POLLOUT;
        if (has_terminal)
            follow_window_size(slots[OUTPUT].fd);
    }
    if (slots[END_OF_INPUT].revents) {
        discard(END_OF_INPUT);
        type_end_of_input(slots[OUTPUT].fd, &is_input_mid_line);
    }
    if (slots[INPUT].revents)
        relay_input();
    for (enum slot slot = OUTPUT; slot <= ERRORS; slot++) {
        if (slots[slot].revents)
            relay_output(slot);
    }
}

/* The start of a siginfo_t, as waitid fills it. */
struct child_state {
    int signal, error, code;
    _Alignas(long) int pid;
    int user, status, rest[26];
};

/* `pid` stays 0 if the command has not come to one of the `states`. It is not reaped. */
static void wait_for(int command, int states, struct child_state *state)
{
    enum { P_PID = 1 };
    state->code = state->pid = state->status = 0;
    sys(waitid, P_PID, command, state, states | WNOWAIT);
}

static void start(int command)
{
    struct child_state state;
    wait_for(command, WSTOPPED | WEXITED, &state);
    /* A failed execve has ended the command, and that signal must stay. */
    if (state.code >= CLD_TRAPPED)
        discard(CHILDREN);
    vmm_pin_request();
    /* The boot's messages, and the input so far, are passed on outside the profile. */
    flush_log();
    struct timespec no_time = {0, 0};
    sys(ppoll, slots, SLOTS, &no_time);
    relay();

    bool is_busy = vmm_call(OP_LOADED, 0) > 0 && !wait_until_idle();
    request.data[0] = is_busy;
    vmm_call(OP_STARTED, 1);
    if (state.code == CLD_TRAPPED)
        sys(ptrace, PTRACE_DETACH, command, 0, state.status == SIGTRAP ? 0 : state.status);
    else
        sys(kill, command, SIGCONT);
}

/* Some programs stop themselves at Ctrl-Z, and the command has no shell to resume it. */
static void resume_if_stopped(int command)
{
    struct child_state state;
    wait_for(command, WSTOPPED | WNOHANG, &state);
    if (state.pid)
        sys(kill, -command, SIGCONT);
}

/* If the command has ended, reports that at once and gives true. Else reaps the orphans. */
static bool reap(int command)
{
    struct child_state state;
    wait_for(command, WEXITED | WNOHANG, &state);
    int status = state.code == CLD_EXITED ? state.status << 8 : state.status;
    if (!state.pid) {
        discard(CHILDREN);
        if (has_terminal)
            resume_if_stopped(command);
        while ((state.pid = sys(wait4, -1, &status, WNOHANG)) != command) {
            if (state.pid <= 0)
                return false;
        }
    }
    int signal = status & 0x7f;
    request.data[0] = signal ? 128 + signal : status >> 8;
    vmm_call(OP_EXITED, 1);
    return true;
}

/*
 * Returns when the command has ended. After each reading of the log there is a rest, so that a
 * kernel that logs without pause does not fill the profile with our reads.
 */
static void follow(int command, int log)
{
    enum { LOG_REST_MS = 250, SECONDS_TO_TERMINATE = 2 };
    /* Poll counts it down. */
    struct timespec time_left, *timeout = NULL;
    bool is_ending = false;

    for (;;) {
        slots[LOG] = (struct pollfd){.fd = timeout ? -1 : log, .events = POLLIN};
        long ready = sys(ppoll, slots, SLOTS, timeout);
        if (ready < 0)
            continue;
        if (slots[CHILDREN].revents && reap(command))
            return;
        if (timeout && (!ready || !(time_left.seconds | time_left.nanoseconds))) {
            timeout = NULL;
            if (is_ending)
                sys(kill, command, SIGKILL);
        }
        relay();
        if (slots[LOG].revents) {
            relay_log();
            time_left = (struct timespec){.nanoseconds = LOG_REST_MS * 1000000};
            timeout = is_ending ? NULL : &time_left;
        }
        if (slots[DOORBELL].revents && !is_ending && vmm_call(OP_SHOULD_END, 0) > 0) {
            sys(kill, -1, SIGTERM);
            is_ending = true;
            time_left = (struct timespec){.seconds = SECONDS_TO_TERMINATE};
            timeout = &time_left;
        }
    }
}

void run_command(const struct settings *settings, int log)
{
    has_terminal = settings->has_terminal;
    slots[ERRORS].fd = slots[END_OF_INPUT].fd = slots[LOG].fd = -1;
    int command = load(settings);
    start(command);
    follow(command, log);

    /* What the command left running would refill the pipes, and change files as they are copied. */
    sys(kill, -1, SIGKILL);
    for (enum slot slot = OUTPUT; slot <= ERRORS; slot++) {
        while (relay_output(slot)) {
        }
    }
}
