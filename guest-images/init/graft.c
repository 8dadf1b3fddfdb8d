/*
 * Lays the packed files over a root on disk, without changing it.
 *
 * An overlay would keep all of the command's writes off the disk, and is not in every kernel. So
 * our files are bind mounts. Where one has nothing to be mounted on, its folder is first covered
 * by a stand-in: a folder in memory, with each of the real one's entries mounted in it.
 *
 * After the switch no path leads to the initramfs. Mounts reach it as the working directory.
 */

#include "init.h"

/* Our folder in the initramfs, and the root's type as statfs gives it: 0 if it is not on disk. */
static int home;
static long disk_type;

static long type_of(const char *path)
{
    long status[16];
    return sys(statfs, path, status) < 0 ? -1 : status[0];
}

/* Adds "/name" to a path of `length` bytes, and gives the new length. */
static size_t descend(char path[PATH_MAX], size_t length, const char *name)
{
    must(length + length_of(name) + 2 > PATH_MAX ? -ENAMETOOLONG : 0, "place", name);
    path[length++] = '/';
    while ((path[length] = *name++))
        length++;
    return length;
}

/* The type of a file, or 0 if there is none. */
static int kind_of(const char *path, int flags)
{
    struct statx status;
    return get_status(AT_FDCWD, path, flags, &status) < 0 ? 0 : status.mode & S_IFMT;
}

/* Makes `from` appear at `to`, which is in memory and vacant. */
static void graft(const char *from, const char *to)
{
    int kind = kind_of(from, AT_SYMLINK_NOFOLLOW);
    if (kind == S_IFLNK) {
        static char target[PATH_MAX];
        target[must(sys(readlinkat, AT_FDCWD, from, target, PATH_MAX - 1), "read", from)] = '\0';
        must(sys(symlinkat, target, AT_FDCWD, to), "link", to);
        return;
    }
    if (kind == S_IFDIR)
        sys(mkdirat, AT_FDCWD, to, 0755);
    else
        sys(mknodat, AT_FDCWD, to, S_IFREG);
    must(sys(mount, from, to, NULL, MS_BIND | MS_REC), "mount", to);
}

static void cover(char folder[PATH_MAX], size_t length)
{
    struct statx status;
    struct listing listing;
    listing.next = listing.end = 0;
    listing.fd = must(open_at(AT_FDCWD, folder, O_DIRECTORY), "open", folder);
    must(get_status(AT_FDCWD, folder, 0, &status), "open", folder);
    int before = must(open_at(AT_FDCWD, ".", O_DIRECTORY), "open", ".");

    sys(mkdirat, home, "stand-in", 0755);
    sys(fchdir, home);
    must(sys(mount, "tmpfs", "stand-in", "tmpfs"), "cover", folder);
    sys(chdir, "stand-in");
    sys(fchmodat, AT_FDCWD, ".", status.mode);
    for (const struct dirent *entry; (entry = next_entry(&listing));) {
        descend(folder, length, entry->name);
        graft(folder, entry->name);
    }
    folder[length] = '\0';
    must(sys(mount, ".", folder, NULL, MS_MOVE), "cover", folder);
    /* A mount on top of the root is seen only by way of "..". */
    sys(chroot, "/..");

    sys(fchdir, before);
    sys(close, before);
    sys(close, listing.fd);
}

void spare_disk(const char *path)
{
    static char folder[PATH_MAX];
    size_t length = 1;
    if (!disk_type)
        return;
    for (size_t at = 0; path[at] && at < PATH_MAX - 1; at++) {
        folder[at] = path[at];
        if (at && path[at] == '/')
            length = at;
    }
    folder[length] = '\0';
    if (type_of(folder) == disk_type)
        cover(folder, length);
}

/* The rules are those of merge() in root.c. */
static void lay(int ours, char path[PATH_MAX], size_t length)
{
    struct listing listing;
    listing.fd = ours;
    listing.next = listing.end = 0;

    for (const struct dirent *entry; (entry = next_entry(&listing));) {
        size_t end = descend(path, length, entry->name);
        int theirs = kind_of(path, AT_SYMLINK_NOFOLLOW);
        sys(fchdir, ours);
        if (entry->type == DT_DIR && kind_of(path, 0) == S_IFDIR) {
            lay(must(open_at(ours, entry->name, O_DIRECTORY), "open", path), path, end);
        } else if (entry->type == DT_LNK && theirs) {
            continue;
        } else if (theirs && theirs != S_IFLNK) {
            must(sys(mount, entry->name, path, NULL, MS_BIND), "lay over the disk's", path);
        } else {
            spare_disk(path);
            sys(unlinkat, AT_FDCWD, path);
            graft(entry->name, path);
        }
    }
    sys(close, ours);
}

void graft_onto_disk(const struct settings *settings)
{
    static char path[PATH_MAX];
    home = must(open_at(AT_FDCWD, "/.tprof", O_DIRECTORY), "open", "/.tprof");
    int staged = must(open_at(AT_FDCWD, STAGED_ROOT, O_DIRECTORY), "open", STAGED_ROOT);
    enter_disk_root(settings);
    disk_type = type_of("/");
    lay(staged, path, 0);
}
