/*
 * The built-in init: process 1 of a Linux guest. It sets up the root, runs one command with its
 * streams and the kernel's log relayed to the VMM, sends back the files that were asked for, and
 * powers off. Given a root on disk and no command, it hands over to that disk's init instead.
 *
 * It is inside the profile, so while the command runs it sleeps unless there are bytes to move.
 */

#include "init.h"

#define SETTINGS "/.tprof/settings"

/* The settings are strings that end in NUL, each led by a letter that says what it is. */
static char **strings_tagged(char tag, char *text, size_t size)
{
    size_t most = (size / 2 + 1) * sizeof(char *);
    long memory = sys(mmap, NULL, most, PROT_READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    char **list = (char **)must(memory, "read", SETTINGS), **next = list;
    for (char *string = text; string < text + size; string += length_of(string) + 1) {
        if (*string == tag)
            *next++ = string + 1;
    }
    return list;
}

/* Gives false if there is nothing to do. */
static bool read_settings(struct settings *settings)
{
    struct statx status;
    if (get_status(AT_FDCWD, SETTINGS, 0, &status) < 0) {
        /* They are the archive's last file, and the kernel stops unpacking when it is full. */
        fail(append(0, "the guest's files did not fit in its memory; raise --memory"));
    }
    size_t size = status.size;
    if (!size)
        return false;

    int file = must(open_at(AT_FDCWD, SETTINGS, O_RDONLY), "open", SETTINGS);
    long memory = sys(mmap, NULL, size, PROT_READ_WRITE, MAP_PRIVATE, file);
    char *text = (char *)must(memory, "read", SETTINGS);
    sys(close, file);

    settings->program = *strings_tagged('p', text, size);
    settings->workdir = *strings_tagged('w', text, size);
    settings->arguments = strings_tagged('a', text, size);
    settings->environment = strings_tagged('e', text, size);
    settings->has_terminal = *strings_tagged('T', text, size);
    settings->terminal_echoes = *strings_tagged('E', text, size);
    settings->copies = strings_tagged('c', text, size);
    settings->copy_out = strings_tagged('o', text, size);
    settings->aliases = strings_tagged('l', text, size);
    settings->modules = strings_tagged('m', text, size);
    settings->disks = strings_tagged('d', text, size);
    settings->shares = strings_tagged('s', text, size);
    settings->shares_are_required = *strings_tagged('S', text, size);
    settings->root = *strings_tagged('r', text, size);
    settings->root_types = strings_tagged('t', text, size);
    settings->root_flags = *strings_tagged('f', text, size);
    settings->root_is_writable = *strings_tagged('W', text, size);
    settings->root_keeps_writes = *strings_tagged('K', text, size);
    settings->init = *strings_tagged('i', text, size);
    return true;
}

ENTRY_POINT(run_init);

_Noreturn void run_init(char **stack)
{
    static struct settings settings;

    /* Only the kernel starts init, which rearranges the root and kills every process. */
    if (sys(getpid) != 1 || !starts_with(stack[1], "/.tprof/"))
        sys(exit_group, stack[0] ? modprobe(stack + 2) : 1);

    vmm_connect();
    if (read_settings(&settings))
        prepare_disks(&settings);
    if (settings.program) {
        int log = open_log();
        connect_shares(&settings);
        prepare_root(&settings);
        run_command(&settings, log);
        copy_out(settings.copy_out);
        flush_shares(&settings);
        if (*settings.disks)
            settle_disks();
    } else if (settings.root) {
        char **arguments = stack + 1;
        enter_disk_root(&settings);
        become_disk_init(&settings, arguments, arguments + (size_t)stack[0] + 1);
    } else {
        request.data[0] = false;
        vmm_call(OP_STARTED, 1);
        open_log();
    }
    flush_log();
    report_taint();
    vmm_call(OP_FINISHED, 0);
    power_off();
}
