/*
 * The part of Linux's interface that init uses. Init has no C library, so that it is small and
 * builds wherever there is a compiler. The values are those of the kernel's uapi headers.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __x86_64__
#include "x86.h"
#else
#include "arm.h"
#endif

/* sys(name, arguments...) makes a system call. Arguments left out are zero. */
#define sys(...) SYS_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define SYS_PADDED(name, a, b, c, d, e, f, ...) \
    system_call(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

enum { ENOENT = 2, EAGAIN = 11, EEXIST = 17, ENODEV = 19, ENAMETOOLONG = 36, ELOOP = 40 };
enum { ENOTDIR = 20, EROFS = 30, EOPNOTSUPP = 95 };
enum { SIGKILL = 9, SIGPIPE = 13, SIGCHLD = 17, SIG_SETMASK = 2, WNOHANG = 1 };
enum { O_RDONLY = 0, O_RDWR = 2, O_NOCTTY = 0400, O_NONBLOCK = 04000, O_CLOEXEC = 02000000 };
enum { O_WRONLY = 1, O_CREAT = 0100, O_EXCL = 0200, O_PATH = 010000000 };
enum { AT_FDCWD = -100, AT_SYMLINK_NOFOLLOW = 0x100, AT_REMOVEDIR = 0x200 };
enum { S_IFMT = 0170000, S_IFDIR = 0040000, S_IFREG = 0100000, S_IFLNK = 0120000 };
enum { S_IFCHR = 0020000 };
enum { MS_RDONLY = 1, MS_REMOUNT = 0x20, MS_BIND = 0x1000, MS_MOVE = 0x2000, MS_REC = 0x4000 };
enum { MNT_DETACH = 2 };
enum { PROT_READ_WRITE = 3, MAP_SHARED = 0x1, MAP_PRIVATE = 0x2, MAP_ANONYMOUS = 0x20 };
enum { SMALLEST_PAGE = 4096, PATH_MAX = 4096 };

/* With 32 bits an address may be negative too, but never this close to zero. */
static inline bool is_error(long result)
{
    return result < 0 && result > -4096;
}

enum { POLLIN = 1, POLLOUT = 4 };

struct pollfd {
    int fd;
    short events, revents;
};

enum { TCGETS = 0x5401, TCSETS = 0x5402 };

struct termios {
    uint32_t input, output, control, local;
    uint8_t discipline, characters[19];
};

struct statx {
    uint32_t before[7];
    uint16_t mode;
    uint64_t inode, size;
    uint64_t between[8];
    struct {
        int64_t seconds;
        uint32_t nanoseconds;
    } modified;
    uint64_t special_device, device;
    uint64_t after[14];
};

static inline long get_status(int folder, const char *name, int flags, struct statx *status)
{
    enum { STATX_BASIC_STATS = 0x7ff };
    return sys(statx, folder, name, flags, STATX_BASIC_STATS, status);
}

struct statfs {
    long type;
    unsigned long block_size, blocks, free_blocks, available_blocks, files, free_files;
    int id[2];
    long longest_name, fragment_size, flags, spare[4];
};

static inline int open_at(int folder, const char *name, int flags)
{
    return sys(openat, folder, name, flags | O_CLOEXEC | O_LARGEFILE);
}

/* The type of a file, or 0 if there is none. */
static inline int kind_of(const char *path, int flags)
{
    struct statx status;
    return get_status(AT_FDCWD, path, flags, &status) < 0 ? 0 : status.mode & S_IFMT;
}

/* Opens a new file for writing. */
static inline int create(const char *path, int mode)
{
    return sys(openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC | O_LARGEFILE, mode);
}

struct dirent {
    uint64_t inode, offset;
    uint16_t size;
    uint8_t type;
    char name[];
};

enum { DT_DIR = 4, DT_LNK = 10 };

/* A folder that is being listed: set `fd` and zero `next` and `end`. */
struct listing {
    int fd;
    long next, end;
    _Alignas(struct dirent) char buffer[1024];
};

/* The next entry other than "." and "..". At NULL, `end` is 0 or a negative error number. */
static inline const struct dirent *next_entry(struct listing *listing)
{
    for (;;) {
        if (listing->next == listing->end) {
            listing->next = 0;
            listing->end = sys(getdents64, listing->fd, listing->buffer, sizeof listing->buffer);
        }
        if (listing->end <= 0)
            return NULL;
        const struct dirent *entry = (const void *)(listing->buffer + listing->next);
        listing->next += entry->size;
        const char *name = entry->name;
        if (name[0] != '.' || name[name[1] == '.' ? 2 : 1])
            return entry;
    }
}

static inline bool starts_with(const char *text, const char *start)
{
    while (*start && *text == *start)
        text++, start++;
    return !*start;
}

static inline size_t length_of(const char *text)
{
    size_t length = 0;
    while (text[length])
        length++;
    return length;
}
