/*
 * Makes room on a read-only root. A folder that lacks an entry is covered by a stand-in: a folder
 * in memory, with each of the real one's entries mounted in it.
 */

#include "disk_root.h"

#define STAND_IN "stand-in"

static bool has_stand_ins, is_root_covered, is_sealed;

void cover(char folder[PATH_MAX], size_t length)
{
    struct statx status;
    struct listing listing;
    listing.next = listing.end = 0;
    listing.fd = must(open_at(AT_FDCWD, folder, O_DIRECTORY), "open", folder);
    must(get_status(AT_FDCWD, folder, 0, &status), "open", folder);
    int before = must(open_at(AT_FDCWD, ".", O_DIRECTORY), "open", ".");

    sys(mkdirat, init_folder, STAND_IN, 0755);
    sys(fchdir, init_folder);
    must(sys(mount, "tmpfs", STAND_IN, "tmpfs"), "cover", folder);
    sys(chdir, STAND_IN);
    sys(fchmodat, AT_FDCWD, ".", status.mode);
    for (const struct dirent *entry; (entry = next_entry(&listing));) {
        descend(folder, length, entry->name);
        bind_entry(folder, entry->name);
    }
    folder[length] = '\0';
    must(sys(mount, ".", folder, NULL, MS_MOVE), "cover", folder);
    /* A mount on top of the root is seen only by way of "..". */
    sys(chroot, "/..");
    has_stand_ins = true;
    is_root_covered |= length == 1;

    sys(fchdir, before);
    sys(close, before);
    sys(close, listing.fd);
}

void seal_root(const char *workdir)
{
    is_sealed = has_stand_ins;
    if (!is_root_covered)
        return;
    /* The seal is on one mount, so a folder that is a mount of its own stays as it is. */
    sys(mount, "/tmp", "/tmp", NULL, MS_BIND | MS_REC);
    if (workdir[1])
        sys(mount, workdir, workdir, NULL, MS_BIND | MS_REC);
    must(sys(mount, NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY), "protect", "/");
}

bool is_seal_broken(void)
{
    enum { ST_RDONLY = 1 };
    struct statfs status;
    return is_sealed && sys(statfs, "/", &status) == 0 && !(status.flags & ST_RDONLY);
}
