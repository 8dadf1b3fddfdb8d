/* The pseudo-terminal of a command that has one. command.c moves its bytes. */

#include "init.h"

#define MULTIPLEXER "/dev/pts/ptmx"

enum { TIOCSWINSZ = 0x5414, TIOCGPTPEER = 0x5441, TIOCSPTLCK = 0x40045431 };
enum { IUTF8 = 040000, ICANON = 2, ECHO = 010, VEOF = 4 };

static int slave;

void open_terminal(bool echoes, int ends[2])
{
    int master = open_at(AT_FDCWD, MULTIPLEXER, O_RDWR | O_NOCTTY | O_NONBLOCK), is_locked = false;
    must(master, "open", MULTIPLEXER " (a terminal needs UNIX98_PTYS)");
    sys(ioctl, master, TIOCSPTLCK, &is_locked);
    slave = sys(ioctl, master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    must(slave, "make", "a terminal");

    struct termios modes;
    must(sys(ioctl, slave, TCGETS, &modes), "set up", "a terminal");
    modes.input |= IUTF8;
    if (!echoes)
        modes.local &= ~ECHO;
    sys(ioctl, slave, TCSETS, &modes);
    follow_window_size(master);
    ends[0] = master;
    ends[1] = slave;
}

void follow_window_size(int master)
{
    /* A size that the command has set holds until the user's window changes. */
    static struct {
        uint32_t rows_and_columns, pixels;
    } size;

    uint32_t latest;
    if (vmm_call(OP_WINDOW_SIZE, 0) != sizeof latest)
        return;
    __builtin_memcpy(&latest, request.data, sizeof latest);
    if (latest != size.rows_and_columns) {
        size.rows_and_columns = latest;
        sys(ioctl, master, TIOCSWINSZ, &size);
    }
}

int start_end_of_input_timer(void)
{
    enum { CLOCK_MONOTONIC = 1, PERIOD_MS = 250 };
    static const struct {
        struct timespec period, first;
    } times = {.period.nanoseconds = PERIOD_MS * 1000000, .first.nanoseconds = 1};

    int timer = sys(timerfd_create, CLOCK_MONOTONIC, O_CLOEXEC | O_NONBLOCK);
    must(timer, "make", "a timer (a terminal needs TIMERFD)");
    sys(timerfd_settime, timer, 0, &times);
    return timer;
}

/*
 * A terminal's input has no lasting end. Each end-of-file character ends one read, and is lost if
 * the terminal changes its mode first. So another is typed whenever there is nothing to read.
 */
void type_end_of_input(int master, bool *is_mid_line)
{
    struct pollfd unread = {.fd = slave, .events = POLLIN};
    struct timespec no_time = {0, 0};
    struct termios modes;
    if (sys(ppoll, &unread, 1, &no_time) != 0 || sys(ioctl, slave, TCGETS, &modes) < 0)
        return;
    /* A line editor takes that character for the end only on an empty line. */
    if (*is_mid_line && !(modes.local & ICANON)) {
        sys(write, master, "\n", 1);
        *is_mid_line = false;
    } else if (modes.characters[VEOF]) {
        sys(write, master, &modes.characters[VEOF], 1);
    }
}
