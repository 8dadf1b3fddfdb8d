/*
 * Lays the packed files over a root on disk, and leaves the disk's own files as they are.
 *
 * An overlay would keep the command's writes off the disk, and is not in every kernel. So our files
 * are bind mounts. On a writable root, what they lack for a mount point is added to the disk
 * (additions.c), so every folder that the command sees is the disk's. The user's data is copied
 * there instead, for the command to change. A read-only root gets stand-ins (stand_in.c).
 */

#include "disk_root.h"

#define DESCRIPTORS "/proc/self/fd/"
#define NEW_LINK "link"

static const struct settings *settings;
static int staged_root;
/* The root's type as statfs gives it: 0 if it is not on disk. */
static long disk_type;
static bool is_writable;

static long type_of(const char *path)
{
    struct statfs status;
    return sys(statfs, path, &status) < 0 ? -1 : status.type;
}

size_t descend(char path[PATH_MAX], size_t length, const char *name)
{
    must(length + length_of(name) + 2 > PATH_MAX ? -ENAMETOOLONG : 0, "place", name);
    path[length++] = '/';
    while ((path[length] = *name++))
        length++;
    return length;
}

/* Gives the length of the folder's path. */
static size_t folder_of(const char *path, char folder[PATH_MAX])
{
    size_t length = 1;
    for (size_t at = 0; path[at] && at < PATH_MAX - 1; at++) {
        folder[at] = path[at];
        if (at && path[at] == '/')
            length = at;
    }
    folder[length] = '\0';
    return length;
}

/* The result lasts until the next call. */
static const char *target_of(const char *link)
{
    static char target[PATH_MAX];
    target[must(sys(readlinkat, AT_FDCWD, link, target, PATH_MAX - 1), "read", link)] = '\0';
    return target;
}

/* Ensures that `path` can be made. Gives true if it will be on the disk, and must be noted. */
static bool make_room(const char *path)
{
    static char folder[PATH_MAX];
    size_t length = folder_of(path, folder);
    if (!disk_type || type_of(folder) != disk_type)
        return false;
    if (!is_writable)
        cover(folder, length);
    return is_writable;
}

/* Makes the folder that a dangling link leads to. */
static void make_target(const char *link, int mode)
{
    char path[PATH_MAX];
    const char *target = target_of(link);
    descend(path, *target == '/' ? 0 : folder_of(link, path), target);
    make_parents(path);
    make_folder(path, mode);
}

void make_folder(const char *path, int mode)
{
    struct statx status;
    if (get_status(AT_FDCWD, path, 0, &status) != -ENOENT)
        return;
    if (kind_of(path, AT_SYMLINK_NOFOLLOW))
        return make_target(path, mode);
    bool is_on_disk = make_room(path);
    long result = sys(mkdirat, AT_FDCWD, path, 0);
    sys(fchmodat, AT_FDCWD, path, mode);
    if (is_on_disk) {
        must_add(result, path);
        note_addition(path);
    }
}

void make_parents(char *path)
{
    for (char *at = path + 1; *at; at++) {
        if (*at == '/') {
            *at = '\0';
            make_folder(path, 0755);
            *at = '/';
        }
    }
}

/* Opens a file, and makes a `name` for it that leads no further if it is a link. */
static int name_itself(const char *path, char name[32])
{
    int file = must_add(open_at(AT_FDCWD, path, O_PATH | O_NOFOLLOW), path);
    size_t length = 0;
    for (; DESCRIPTORS[length]; length++)
        name[length] = DESCRIPTORS[length];
    for (int rest = file; rest >= 10; rest /= 10)
        length++;
    name[length + 1] = '\0';
    for (int rest = file; length >= sizeof DESCRIPTORS - 1; rest /= 10)
        name[length--] = '0' + rest % 10;
    return file;
}

/* Hides what is at `to` behind `from`. Either may be a link, which mount(2) would follow. */
static void mount_over(const char *from, const char *to)
{
    char source[32], target[32];
    int source_file = name_itself(from, source), target_file = name_itself(to, target);
    bool is_link = kind_of(from, AT_SYMLINK_NOFOLLOW) == S_IFLNK;
    bool hides_link = kind_of(to, AT_SYMLINK_NOFOLLOW) == S_IFLNK;
    must_add(sys(mount, is_link ? source : from, hides_link ? target : to, NULL, MS_BIND), to);
    sys(close, source_file);
    sys(close, target_file);
    /* A write to it would succeed, and never reach the disk. */
    if (settings->root_keeps_writes && !is_link)
        must_add(sys(mount, NULL, to, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY), to);
}

void make_link(const char *path, const char *target)
{
    if (disk_type && kind_of(path, AT_SYMLINK_NOFOLLOW)) {
        sys(fchdir, init_folder);
        must(sys(symlinkat, target, AT_FDCWD, NEW_LINK), "link", path);
        mount_over(NEW_LINK, path);
        sys(unlinkat, AT_FDCWD, NEW_LINK);
        return;
    }
    bool is_on_disk = make_room(path);
    sys(unlinkat, AT_FDCWD, path);
    must_add(sys(symlinkat, target, AT_FDCWD, path), path);
    if (is_on_disk)
        note_addition(path);
}

void bind_entry(const char *from, const char *to)
{
    int kind = kind_of(from, AT_SYMLINK_NOFOLLOW);
    if (kind == S_IFLNK) {
        must(sys(symlinkat, target_of(from), AT_FDCWD, to), "link", to);
        return;
    }
    if (kind == S_IFDIR)
        sys(mkdirat, AT_FDCWD, to, 0755);
    else
        sys(mknodat, AT_FDCWD, to, S_IFREG);
    must(sys(mount, from, to, NULL, MS_BIND | MS_REC), "mount", to);
}

static bool is_users_data(const char *path)
{
    for (char **copy = settings->copies; *copy; copy++) {
        size_t length = length_of(*copy);
        if (starts_with(path, *copy) && (length == 1 || !path[length] || path[length] == '/'))
            return true;
    }
    return false;
}

/* The command needs room on the disk too. */
static bool fits_well(uint64_t size)
{
    struct statfs status;
    return sys(statfs, "/", &status) == 0 &&
           2 * size < (uint64_t)status.available_blocks * status.block_size;
}

static long copy_contents(const char *from, int to)
{
    int file = must(open_at(AT_FDCWD, from, O_RDONLY), "open", from);
    long result;
    do
        result = sys(sendfile, to, file, NULL, 1 << 30);
    while (result > 0);
    sys(close, file);
    return result;
}

/* `to` is on the disk, and vacant. */
static void add_file(const char *from, const struct statx *status, const char *to)
{
    bool is_copied = is_users_data(to) && fits_well(status->size);
    int file = must_add(create(to, 0), to);
    long result = is_copied ? copy_contents(from, file) : 0;
    sys(close, file);
    if (is_copied) {
        long seconds = status->modified.seconds, times[4] = {seconds, 0, seconds, 0};
        sys(fchmodat, AT_FDCWD, to, status->mode);
        sys(utimensat, AT_FDCWD, to, times);
    }
    note_addition(to);
    must_add(result, to);
    if (!is_copied)
        mount_over(from, to);
}

/* The rules are those of merge() in root.c. */
static void lay(int ours, char path[PATH_MAX], size_t length)
{
    struct listing listing;
    listing.fd = ours;
    listing.next = listing.end = 0;

    for (const struct dirent *entry; (entry = next_entry(&listing));) {
        struct statx status;
        const char *name = entry->name;
        size_t end = descend(path, length, name);
        bool is_taken = kind_of(path, AT_SYMLINK_NOFOLLOW);
        must(get_status(ours, name, AT_SYMLINK_NOFOLLOW, &status), "open", path);
        sys(fchdir, ours);
        if (!is_taken && !make_room(path)) {
            bind_entry(name, path);
        } else if (entry->type == DT_DIR) {
            make_folder(path, status.mode);
            must_add(kind_of(path, 0) == S_IFDIR ? 0 : -ENOTDIR, path);
            lay(must(open_at(ours, name, O_DIRECTORY), "open", path), path, end);
        } else if (entry->type == DT_LNK) {
            if (!is_taken)
                make_link(path, target_of(name));
        } else if (is_taken) {
            mount_over(name, path);
        } else {
            add_file(name, &status, path);
        }
    }
    sys(close, ours);
}

void begin_install(const struct settings *given)
{
    settings = given;
    staged_root = must(open_at(AT_FDCWD, STAGED_ROOT, O_DIRECTORY), "open", STAGED_ROOT);
    enter_disk_root(settings);
    disk_type = type_of("/");
    is_writable = begin_additions();
}

void install_packed_files(void)
{
    static char path[PATH_MAX];
    lay(staged_root, path, 0);
}

void end_install(void)
{
    if (is_writable)
        end_additions();
    else if (settings->root_keeps_writes)
        seal_root(settings->workdir);
}
