/*
 * Makes the root that the command sees.
 *
 * The packed files may be laid over a user's initrd, which the kernel's unpacker does badly. A
 * directory replaces a link, so a /lib of ours would cut off their /lib/modules. A link cannot
 * replace a directory, so our /lib -> usr/lib would be lost. A file is overwritten in place, and
 * with it all its hard links: every busybox applet at once. So the files are packed under
 * /.tprof/root, where nothing is in their way, and are moved into place here.
 */

#include "disk_root.h"

#define STAGED_SHM "/.tprof/shm"

/* Folders are merged, through their links; our files replace theirs; our links replace nothing. */
static void merge(int ours, int theirs)
{
    enum { RENAME_NOREPLACE = 1 };
    struct listing listing;
    listing.fd = ours;
    listing.next = listing.end = 0;

    for (const struct dirent *entry; (entry = next_entry(&listing));) {
        const char *name = entry->name;
        if (entry->type == DT_DIR) {
            int folder = open_at(theirs, name, O_DIRECTORY);
            if (folder >= 0) {
                merge(must(open_at(ours, name, O_DIRECTORY), "open", name), folder);
                continue;
            }
            sys(unlinkat, theirs, name);
        }
        int flags = entry->type == DT_LNK ? RENAME_NOREPLACE : 0;
        long result = sys(renameat2, ours, name, theirs, name, flags);
        if (result != -EEXIST)
            must(result, "lay over the initrd's", name);
    }
    sys(close, ours);
    sys(close, theirs);
}

/* Where a link of ours gave way, the paths that led through it need links of their own. */
static void restore_alias(char *alias, const char *file)
{
    struct statx found, wanted;
    if (get_status(AT_FDCWD, file, 0, &wanted) < 0)
        return;
    if (get_status(AT_FDCWD, alias, 0, &found) == 0 && found.inode == wanted.inode &&
        found.device == wanted.device)
        return;
    make_parents(alias);
    make_link(alias, file);
}

/* A file system that this kernel lacks is left out: most commands will not miss it. */
static void mount(const char *type, const char *path, const char *options)
{
    make_folder(path, 0755);
    sys(mount, type, path, type, 0, options);
}

/* /tmp and /run stay folders of the root, which is in memory too: a mount would hide files. */
static void mount_file_systems(void)
{
    mount("proc", "/proc", NULL);
    mount("sysfs", "/sys", NULL);
    mount("tracefs", "/sys/kernel/tracing", NULL);
    mount("debugfs", "/sys/kernel/debug", NULL);
    mount("devtmpfs", "/dev", NULL);
    mount("devpts", "/dev/pts", "ptmxmode=0666");
    mount("tmpfs", "/dev/shm", NULL);

    sys(symlinkat, "/proc/self/fd", AT_FDCWD, "/dev/fd");
    sys(symlinkat, "/proc/self/fd/0", AT_FDCWD, "/dev/stdin");
    sys(symlinkat, "/proc/self/fd/1", AT_FDCWD, "/dev/stdout");
    sys(symlinkat, "/proc/self/fd/2", AT_FDCWD, "/dev/stderr");
}

static void raise_loopback(void)
{
    enum { AF_INET = 2, SOCK_DGRAM = 2, SIOCSIFFLAGS = 0x8914, IFF_UP = 1 };
    static const struct {
        char name[16];
        short flags;
        char rest[22];
    } interface = {.name = "lo", .flags = IFF_UP};

    int socket = sys(socket, AF_INET, SOCK_DGRAM);
    if (socket >= 0) {
        sys(ioctl, socket, SIOCSIFFLAGS, &interface);
        sys(close, socket);
    }
}

static void prepare_root_in_memory(void)
{
    merge(must(open_at(AT_FDCWD, STAGED_ROOT, O_DIRECTORY), "open", STAGED_ROOT),
          must(open_at(AT_FDCWD, "/", O_DIRECTORY), "open", "/"));
    sys(fchmodat, AT_FDCWD, "/tmp", 01777);
    bool shm_has_files = sys(renameat2, AT_FDCWD, "/dev/shm", AT_FDCWD, STAGED_SHM) == 0;
    mount_file_systems();
    if (shm_has_files)
        sys(mount, STAGED_SHM, "/dev/shm", NULL, MS_BIND);
}

void prepare_root(const struct settings *settings)
{
    if (settings->root) {
        begin_install(settings);
        make_folder("/tmp", 01777);
        mount_file_systems();
        install_packed_files();
    } else {
        prepare_root_in_memory();
    }
    sys(fchmodat, AT_FDCWD, "/dev/shm", 01777);
    for (char **pair = settings->aliases; *pair; pair += 2)
        restore_alias(pair[0], pair[1]);
    raise_loopback();

    make_parents(settings->workdir);
    make_folder(settings->workdir, 0755);
    mount_shares(settings);
    /* Their folders may be shared too, and then the host is asked for them outside the profile. */
    for (char **pair = settings->aliases; *pair; pair += 2)
        kind_of(*pair, 0);
    if (settings->root)
        end_install();
    must(sys(chdir, settings->workdir), "enter", settings->workdir);
}
