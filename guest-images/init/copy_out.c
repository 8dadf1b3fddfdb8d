/* Sends files and folders to the VMM, as the records that src/copy_out/stream.rs describes. */

#include "init.h"

enum kind { FOLDER = 1, FILE, DATA, END, LINK, UNREADABLE };

struct header {
    uint32_t kind, number, length;
};

enum { MAX_DEPTH = 128, MAX_BODY = MAX_DATA - sizeof(struct header) };

static char *const body = request.data + sizeof(struct header);

/* Sends a record whose body is in place. */
static void send(enum kind kind, uint32_t number, uint32_t length)
{
    struct header header = {kind, number, length};
    __builtin_memcpy(request.data, &header, sizeof header);
    if (vmm_call(OP_COPY_OUT, sizeof header + length) < 0) {
        vmm_call(OP_FINISHED, 0);
        power_off();
    }
}

static uint32_t put_name(const char *name)
{
    return append(sizeof(struct header), name) - sizeof(struct header);
}

/* Gives a negative error number if nothing could be sent. */
static long send_entry(int folder, const char *name, int depth);

static long send_contents(int file)
{
    /* Files in /proc and /sys do not know their size, so only the end of the data counts. */
    long length;
    while ((length = sys(read, file, body, MAX_BODY)) > 0)
        send(DATA, 0, length);
    return length;
}

static void send_or_excuse(int folder, const char *name, int depth)
{
    long result = send_entry(folder, name, depth);
    if (result < 0)
        send(UNREADABLE, -result, put_name(name));
}

static long send_children(int folder, int depth)
{
    struct listing listing;
    listing.fd = folder;
    listing.next = listing.end = 0;
    for (const struct dirent *entry; (entry = next_entry(&listing));)
        send_or_excuse(folder, entry->name, depth + 1);
    return listing.end;
}

static long send_link(int folder, const char *name)
{
    uint32_t name_length = put_name(name);
    long target_length = sys(readlinkat, folder, name, body + name_length, PATH_MAX);
    if (target_length < 0)
        return target_length;
    send(LINK, name_length, name_length + target_length);
    return 0;
}

static long send_entry(int folder, const char *name, int depth)
{
    struct statx status;
    long result = get_status(folder, name, depth ? AT_SYMLINK_NOFOLLOW : 0, &status);
    if (result < 0)
        return result;
    int type = status.mode & S_IFMT;
    if (type == S_IFLNK)
        return send_link(folder, name);
    /* A socket or FIFO in a folder has no contents to lose. */
    if (type != S_IFDIR && type != S_IFREG)
        return depth ? 0 : -EOPNOTSUPP;
    if (type == S_IFDIR && depth == MAX_DEPTH)
        return -ELOOP;

    /* A file such as trace_pipe would wait for more for ever. */
    int fd = open_at(folder, name, O_RDONLY | O_NONBLOCK);
    if (fd < 0)
        return fd;
    send(type == S_IFDIR ? FOLDER : FILE, status.mode, put_name(name));
    result = type == S_IFDIR ? send_children(fd, depth) : send_contents(fd);
    send(END, result == -EAGAIN ? 0 : -result, 0);
    sys(close, fd);
    return 0;
}

void copy_out(char **paths)
{
    for (; *paths; paths++)
        send_or_excuse(AT_FDCWD, *paths, 0);
}
