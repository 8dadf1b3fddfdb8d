/*
 * What init adds to a writable root on disk: folders, links, mount points and copies.
 *
 * Each is noted in a list on that disk, and removed at the end unless the command has changed it.
 * After a crash the list is still there, and the next run that may write to the disk does it.
 * An entry is a fingerprint in hexadecimal letters, a path, and NUL.
 */

#include "disk_root.h"

#define LIST "/.tprof-vmm-additions"

enum { DIGITS = 16 };

static bool has_additions;
static int list;

/* FNV-1a. */
static uint64_t hash(uint64_t state, const void *bytes, long length)
{
    for (long at = 0; at < length; at++)
        state = (state ^ ((const uint8_t *)bytes)[at]) * 0x100000001b3;
    return state;
}

/* A time can be too coarse to show a change, and the same contents may have been written anew. */
static void take_fingerprint(const char *path, char digits[DIGITS])
{
    static char buffer[65536];
    struct statx status;
    if (get_status(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, &status) < 0)
        status.mode = 0;

    uint64_t state = hash(0xcbf29ce484222325, &status.mode, sizeof status.mode);
    if ((status.mode & S_IFMT) == S_IFLNK) {
        state = hash(state, buffer, sys(readlinkat, AT_FDCWD, path, buffer, sizeof buffer));
    } else if ((status.mode & S_IFMT) == S_IFREG) {
        state = hash(state, &status.modified.seconds, sizeof status.modified.seconds);
        int file = open_at(AT_FDCWD, path, O_RDONLY);
        for (long length; (length = sys(read, file, buffer, sizeof buffer)) > 0;)
            state = hash(state, buffer, length);
        sys(close, file);
    }
    for (int digit = 0; digit < DIGITS; digit++, state >>= 4)
        digits[digit] = 'a' + (state & 15);
}

bool begin_additions(void)
{
    list = create(LIST, 0600);
    has_additions = list != -EROFS;
    if (has_additions)
        must_add(list, LIST);
    return has_additions;
}

void note_addition(const char *path)
{
    char digits[DIGITS];
    take_fingerprint(path, digits);
    must_add(sys(write, list, digits, DIGITS), path);
    must_add(sys(write, list, path, length_of(path) + 1), path);
}

/* No crash can then part the list from the additions, and their writing is not in the profile. */
void end_additions(void)
{
    sys(close, list);
    list = -1;
    sys(sync);
}

long must_add(long result, const char *path)
{
    if (is_error(result) && has_additions) {
        end_additions();
        remove_additions();
    }
    return must(result, "add to the root", path);
}

/* A folder that the command has put something in is not empty, and so stays. */
static void remove_if_unchanged(const char *entry)
{
    char digits[DIGITS + 1];
    if (length_of(entry) <= DIGITS)
        return;
    const char *path = entry + DIGITS;
    take_fingerprint(path, digits);
    digits[DIGITS] = '\0';
    bool is_folder = kind_of(path, AT_SYMLINK_NOFOLLOW) == S_IFDIR;
    if (starts_with(entry, digits))
        sys(unlinkat, AT_FDCWD, path, is_folder ? AT_REMOVEDIR : 0);
}

void remove_stale_additions(void)
{
    struct statx status;
    if (kind_of(LIST, AT_SYMLINK_NOFOLLOW) != S_IFREG || get_status(AT_FDCWD, LIST, 0, &status) < 0)
        return;
    int file = open_at(AT_FDCWD, LIST, O_RDWR);
    if (file < 0)
        return;
    /* An empty list cannot be mapped. */
    size_t size = status.size;
    long memory = sys(mmap, NULL, size, PROT_READ_WRITE, MAP_PRIVATE, file);
    sys(close, file);
    if (!is_error(memory)) {
        /* From the last entry back, so that a folder comes after its contents. */
        char *text = (char *)memory;
        text[size - 1] = '\0';
        for (size_t at = size; at--;) {
            if (!at || !text[at - 1])
                remove_if_unchanged(text + at);
        }
        sys(munmap, memory, size);
    }
    sys(unlinkat, AT_FDCWD, LIST);
}

void remove_additions(void)
{
    if (!has_additions)
        return;
    /* A mount point cannot be removed, by whatever path. */
    sys(umount2, "/", MNT_DETACH);
    sys(fchdir, init_folder);
    must(sys(chroot, BARE_ROOT), "return to", "the root");
    sys(mount, NULL, "/", NULL, MS_REMOUNT);
    remove_stale_additions();
    sys(mount, NULL, "/", NULL, MS_REMOUNT | MS_RDONLY);
}
