/*
 * Mounts the host's files. src/sharing.rs has laid out a folder for each mount.
 *
 * A share whose writes are thrown away is the lower layer of an overlay. What was packed at its
 * place becomes the upper layer, so those files stay in memory and in front of the host's.
 */

#include "disk_root.h"

#define OVERLAY_OPTIONS "lowerdir=lower,upperdir=layer/upper,workdir=layer/work,redirect_dir=on"

/* The strings of one mount in the settings. */
enum { FOLDER, PLACE, FLAGS, STRINGS };

static bool is_connected;
static int own_folder;

static bool has_flag(char **share, char flag)
{
    return share[FLAGS][0] == flag || (share[FLAGS][0] && share[FLAGS][1] == flag);
}

static bool has_file_system(const char *type)
{
    long context = sys(fsopen, type);
    sys(close, context);
    return context >= 0;
}

void connect_shares(const struct settings *settings)
{
    if (!*settings->shares)
        return;
    own_folder = must(open_at(AT_FDCWD, "/.tprof", O_DIRECTORY), "open", "/.tprof");
    sys(mkdirat, AT_FDCWD, HOST_FILES, 0700);
    is_connected = has_file_system("overlay") && sys(mount, "tprof", HOST_FILES, "virtiofs") == 0;
    if (!is_connected)
        vmm_call(OP_NOT_SHARED, 0);
    if (!is_connected && settings->shares_are_required)
        fail(append(0, "the guest cannot mount a --share"));
}

static void enter_folder(char **share)
{
    sys(fchdir, own_folder);
    must(sys(chdir, share[FOLDER]), "share", share[PLACE]);
}

/*
 * A folder of a disk cannot be moved, and is hidden instead. And given root=, Linux makes its first
 * root a ramfs, which lacks what an overlay needs.
 */
static void make_upper_layer(char **share, bool is_on_disk)
{
    enter_folder(share);
    if (is_on_disk)
        sys(mount, "tmpfs", "layer", "tmpfs");
    sys(mkdirat, AT_FDCWD, "layer/work", 0755);
    bool is_moved = !*share[FLAGS] &&
                    sys(renameat2, AT_FDCWD, share[PLACE], AT_FDCWD, "layer/upper") == 0;
    sys(mkdirat, AT_FDCWD, is_moved ? share[PLACE] : "layer/upper", 0755);
}

static void mount_share(char **share)
{
    char *place = share[PLACE];
    bool is_overlay = !has_flag(share, 'w'), is_file = has_flag(share, 'f');
    make_parents(place);
    if (is_file)
        sys(close, create(place, 0644));
    else
        make_folder(place, 0755);
    enter_folder(share);
    if (is_overlay)
        must(sys(mount, "overlay", "view", "overlay", 0, OVERLAY_OPTIONS), "share", place);
    long how = is_overlay && !is_file ? MS_MOVE : MS_BIND;
    must(sys(mount, "source", place, NULL, how), "share", place);
}

void mount_shares(const struct settings *settings)
{
    if (!is_connected)
        return;
    char **first = settings->shares, **end = first;
    while (*end)
        end += STRINGS;
    /* Inner places go first, so that no upper layer lies in another. */
    for (char **share = end; share != first;)
        make_upper_layer(share -= STRINGS, settings->root);
    for (char **share = first; share != end; share += STRINGS)
        mount_share(share);
    /* Every dynamic program looks for this. The answer is cached, and is then in no profile. */
    kind_of("/etc/ld.so.preload", 0);
}

/* Only what was written through a mapping can still be waiting. */
void flush_shares(const struct settings *settings)
{
    for (char **share = settings->shares; *share; share += STRINGS) {
        if (has_flag(share, 'w')) {
            sys(sync);
            return;
        }
    }
}
