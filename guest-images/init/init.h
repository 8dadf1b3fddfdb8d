/* Declarations that the files of the built-in init share. main.c has the overview. */
#pragma once

#include "linux.h"

#define STAGED_ROOT "/.tprof/root"
#define HOST_FILES "/.tprof/host"
#define MODULE_FILES HOST_FILES "/generated/"

/* The settings that src/payload.rs wrote. Every list ends with NULL. */
struct settings {
    char *program; /* NULL if there is no command */
    char *workdir;
    char **arguments;
    char **environment;
    bool has_terminal;
    bool terminal_echoes;
    char **copies; /* where --copy-in has put the command's data */
    char **copy_out;
    char **aliases; /* pairs: a path, then the file that it must lead to */
    char **modules;
    char **disks;
    char **shares; /* shares.c knows their form */
    bool shares_are_required;
    char *root; /* NULL if it is not on a disk */
    char **root_types;
    char *root_flags;
    bool root_is_writable;
    bool root_keeps_writes;
    char *init; /* the disk's own */
};

/* vmm.c */

enum op {
    OP_STARTED = 1,
    OP_STDOUT,
    OP_STDERR,
    OP_READ_STDIN,
    OP_EXITED,
    OP_COPY_OUT,
    OP_FAILED,
    OP_FINISHED,
    OP_LOADED,
    OP_LOG,
    OP_TAINT,
    OP_SHOULD_END,
    OP_NOT_SHARED,
    OP_WINDOW_SIZE,
};

enum { MAX_DATA = 65536 };

extern struct request {
    uint32_t op, length;
    int32_t result;
    uint32_t serial;
    char data[MAX_DATA];
} request;

void vmm_connect(void);
/* Gains the right to call the VMM, or sees to it that execve will not pass it on. */
long vmm_permit(bool allowed);
/* Keeps the kernel from moving the request. A fork would undo it. */
void vmm_pin_request(void);
/* Sends the first `length` bytes of request.data, and gives the result. */
int vmm_call(enum op op, uint32_t length);
/* Asks for input, which arrives in request.data. Gives its length, 0 at its end, or -EAGAIN. */
int vmm_read_stdin(uint32_t most);
/* Adds `text` to the `length` bytes in request.data, as far as it fits. Gives the new length. */
uint32_t append(uint32_t length, const char *text);
/* Adds ": " and the meaning of a failed system call's result in the same way. */
uint32_t append_error(uint32_t length, long result);
/* Gives `result`, unless it is an error: then reports "cannot ACTION OBJECT" and powers off. */
long must(long result, const char *action, const char *object);
/* Reports the first `length` bytes of request.data as a failure, and powers off. */
_Noreturn void fail(uint32_t length);
_Noreturn void power_off(void);

/* disk.c */
void prepare_disks(const struct settings *settings);
void enter_disk_root(const struct settings *settings);
void become_disk_init(const struct settings *settings, char **arguments, char **environment);
void settle_disks(void);

/* shares.c */

/* Call it before the root changes. */
void connect_shares(const struct settings *settings);
void mount_shares(const struct settings *settings);
void flush_shares(const struct settings *settings);

/* modprobe.c */

/* Gives the exit status. */
int modprobe(char **arguments);

/* root.c */
void prepare_root(const struct settings *settings);

/* idle.c */

struct timespec {
    long seconds, nanoseconds;
};

/* Gives false if the kernel is still busy when the time is up. */
bool wait_until_idle(void);

/* log.c */

/* Gives a descriptor to poll for new records. Call it before the root changes. */
int open_log(void);
/* Passes on one request's worth of records. Gives true if there may be more. */
bool relay_log(void);
void flush_log(void);
void report_taint(void);

/* terminal.c */

/* Gives the master, which never blocks, and then the command's end. */
void open_terminal(bool echoes, int ends[2]);
void follow_window_size(int master);
/* Gives a descriptor that is readable whenever type_end_of_input is due. */
int start_end_of_input_timer(void);
void type_end_of_input(int master, bool *is_mid_line);

/* command.c */
void run_command(const struct settings *settings, int log);

/* copy_out.c */
void copy_out(char **paths);
