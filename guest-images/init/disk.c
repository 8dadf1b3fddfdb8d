/* Loads the disks' drivers, switches to a root on one, and leaves them clean at the end. */

#include "disk_root.h"

#define DEVICES "/.tprof/dev"
#define NEW_ROOT "/.tprof/new-root"

int init_folder;

static long load(const char *path)
{
    int file = must(open_at(AT_FDCWD, path, O_RDONLY), "open", path);
    long result = sys(finit_module, file, "");
    sys(close, file);
    sys(unlinkat, AT_FDCWD, path);
    return result;
}

/* The driver has probed its disks and read their partition tables by the time that it is loaded. */
void prepare_disks(const struct settings *settings)
{
    /* Each is led by whether it may fail, as a cipher for another kind of CPU does. */
    for (char **module = settings->modules; *module; module++) {
        long result = load(*module + 1);
        if (**module == '!' && result != -EEXIST)
            must(result, "load", *module + 1);
    }
    if (!*settings->disks)
        return;

    sys(mkdirat, AT_FDCWD, "/dev", 0755);
    sys(mkdirat, AT_FDCWD, DEVICES, 0755);
    must(sys(mount, "devtmpfs", DEVICES, "devtmpfs"), "mount", "devtmpfs");
    must(sys(chdir, DEVICES "/.."), "enter", DEVICES);
    for (char **disk = settings->disks; *disk; disk++) {
        struct statx status;
        if (get_status(AT_FDCWD, *disk + 1, 0, &status) < 0) {
            uint32_t length = append(append(0, "the guest has no "), *disk);
            fail(append(length, "; its kernel needs " DISKS_NEED));
        }
    }
    sys(chdir, "/");
}

void enter_disk_root(const struct settings *settings)
{
    /* The device goes by its usual name, which is what /proc/mounts will show. */
    must(sys(mount, DEVICES, "/dev", NULL, MS_BIND), "mount", "/dev");
    sys(mkdirat, AT_FDCWD, NEW_ROOT, 0755);
    long result = -ENODEV, flags = settings->root_is_writable ? 0 : MS_RDONLY;
    for (char **type = settings->root_types; *type && result < 0; type++)
        result = sys(mount, settings->root, NEW_ROOT, *type, flags, settings->root_flags);
    must(result, "mount the root", settings->root);
    sys(umount2, "/dev");
    sys(mkdirat, AT_FDCWD, "/.tprof/" BARE_ROOT, 0755);
    must(sys(mount, NEW_ROOT, "/.tprof/" BARE_ROOT, NULL, MS_BIND), "mount", settings->root);
    init_folder = must(open_at(AT_FDCWD, "/.tprof", O_DIRECTORY), "open", "/.tprof");

    sys(chdir, NEW_ROOT);
    must(sys(mount, ".", "/", NULL, MS_MOVE), "switch to", settings->root);
    must(sys(chroot, "."), "switch to", settings->root);
    remove_stale_additions();
}

/* It gets what the kernel would have given it: the console, /dev, arguments and variables. */
void become_disk_init(const struct settings *settings, char **arguments, char **environment)
{
    sys(mount, "devtmpfs", "/dev", "devtmpfs");
    arguments[0] = settings->init;
    vmm_permit(false);
    long result = sys(execve, settings->init, arguments, environment);
    vmm_permit(true);
    must(result, "run the disk's", settings->init);
}

/* The next byte of the list of mounts, or NUL. Only one list is ever read. */
static char next_byte(int mounts)
{
    static char buffer[4096];
    static long next, end;
    if (next >= end) {
        next = 0;
        end = sys(read, mounts, buffer, sizeof buffer);
    }
    return next < end ? buffer[next++] : '\0';
}

/* Reads up to `separator`, undoing octal escapes (fstab(5)). Gives false at the end of the list. */
static bool next_field(int mounts, char separator, char field[PATH_MAX])
{
    size_t length = 0;
    for (char byte; (byte = next_byte(mounts)) != separator;) {
        if (!byte)
            return false;
        if (byte == '\\') {
            for (int digits = byte = 0; digits < 3; digits++)
                byte = byte * 8 + next_byte(mounts) - '0';
        }
        if (length < PATH_MAX - 1)
            field[length++] = byte;
    }
    field[length] = '\0';
    return true;
}

/* Unlike unmounting, making a file system read-only works on the root, and in any order. */
void settle_disks(void)
{
    static char path[PATH_MAX], field[PATH_MAX];

    /* The command's leftovers have been killed, but may still have files open for writing. */
    while (sys(wait4, -1) > 0) {
    }
    sys(sync);
    bool has_lost_writes = is_seal_broken();
    int mounts = open_at(AT_FDCWD, "/proc/mounts", O_RDONLY);
    while (next_field(mounts, ' ', field) && next_field(mounts, ' ', path)) {
        if (starts_with(field, "/dev/vd"))
            sys(mount, NULL, path, NULL, MS_REMOUNT | MS_RDONLY);
        next_field(mounts, '\n', field);
    }
    remove_additions();
    /* A file system on a loop device has only now written to its file. */
    sys(sync);
    if (has_lost_writes) {
        fail(append(0, "the command remounted the read-only root, of which some folders are in "
                       "memory and not on the disk; boot with --append rw"));
    }
}
