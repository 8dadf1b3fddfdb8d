/*
 * modprobe(8), for the command and for the kernel: this program under another name. The host finds
 * and unpacks the modules, and src/modules/loader.rs describes the files that it offers.
 */

#include "init.h"

#define USAGE "usage: modprobe [-q] [-n] [-a | -r] MODULE... | MODULE PARAMETER...\n"

enum { MAX_MODULES = 256 };

static bool is_quiet, is_dry_run, removes, takes_all, must_be_new;

/* The result lasts until the next call. */
static const char *join(const char *first, const char *second, const char *third)
{
    uint32_t length = append(append(append(0, first), second), third);
    request.data[length < MAX_DATA ? length : 0] = '\0';
    return request.data;
}

static bool check(long result, const char *action, const char *name)
{
    if (result < 0 && !is_quiet) {
        uint32_t length = append(append(append(0, "modprobe: cannot "), action), name);
        sys(write, 2, request.data, append(append_error(length, result), "\n"));
    }
    return result >= 0;
}

static bool is_loaded(const char *name)
{
    char state = 0;
    int file = open_at(AT_FDCWD, join("/sys/module/", name, "/initstate"), O_RDONLY);
    sys(read, file, &state, 1);
    sys(close, file);
    return state == 'l';
}

static long load(const char *name, const char *parameters, char **more)
{
    if (is_loaded(name))
        return -EEXIST;
    int file = open_at(AT_FDCWD, join(MODULE_FILES, name, ".ko"), O_RDONLY);
    uint32_t length = append(0, parameters);
    for (; more && *more; more++)
        length = append(append(length, " "), *more);
    request.data[length < MAX_DATA ? length : 0] = '\0';
    long result = file < 0 ? file : sys(finit_module, file, request.data);
    sys(close, file);
    return result;
}

/* The module itself comes last, after all that it depends on. */
static bool probe(const char *name, char **parameters)
{
    static char list[MAX_DATA];
    int file = open_at(AT_FDCWD, join(MODULE_FILES, name, ".list"), O_RDONLY);
    long size = file < 0 ? file : sys(read, file, list, sizeof list - 2);
    sys(close, file);
    if (!check(size, "find the module ", name))
        return false;

    char *modules[MAX_MODULES];
    int count = 0;
    for (char *at = list; at < list + size && count < MAX_MODULES && !is_dry_run; count++) {
        modules[count] = at;
        at += length_of(at) + 1;
        at += length_of(at) + 1;
    }
    for (int step = 0; step < count; step++) {
        int index = removes ? count - 1 - step : step;
        bool is_last = index == count - 1;
        const char *module = modules[index] + 1, *own = module + length_of(module) + 1;
        long result = removes ? sys(delete_module, module, O_NONBLOCK)
                              : load(module, own, is_last ? parameters : NULL);
        bool was_done = result == (removes ? -ENOENT : -EEXIST) && !(is_last && must_be_new);
        bool matters = *modules[index] == '!' && (is_last || !removes) && !was_done;
        if (matters && !check(result, removes ? "remove " : "load ", module))
            return false;
    }
    return true;
}

static bool is_equal(const char *one, const char *other)
{
    return starts_with(one, other) && starts_with(other, one);
}

/* Gives false for an option that is not known. Those that change nothing here are accepted. */
static bool take_letter(char letter)
{
    is_quiet |= letter == 'q';
    is_dry_run |= letter == 'n';
    removes |= letter == 'r';
    takes_all |= letter == 'a' || letter == 'r';
    must_be_new |= letter == '1';
    for (const char *known = "qnra1bisv"; *known; known++) {
        if (letter == *known)
            return true;
    }
    return false;
}

static bool take_option(const char *option)
{
    static const char *const long_forms[] = {
        "q--quiet", "n--dry-run", "r--remove", "a--all", "1--first-time", "v--verbose", NULL,
    };
    for (const char *const *form = long_forms; *form; form++) {
        if (is_equal(option, *form + 1))
            return take_letter(**form);
    }
    while (*++option) {
        if (!take_letter(*option))
            return false;
    }
    return true;
}

int modprobe(char **arguments)
{
    /* Options may come anywhere before "--". The other words are gathered at the start. */
    char **words = arguments;
    bool are_options_over = false, is_valid = true;
    for (char **argument = arguments; *argument; argument++) {
        if (are_options_over || **argument != '-')
            *words++ = *argument;
        else if (is_equal(*argument, "--"))
            are_options_over = true;
        else
            is_valid &= take_option(*argument);
    }
    *words = NULL;
    if (!is_valid || !*arguments) {
        sys(write, 2, USAGE, sizeof USAGE - 1);
        return 1;
    }
    if (!takes_all)
        return !probe(*arguments, arguments + 1);
    int status = 0;
    for (; *arguments; arguments++)
        status |= !probe(*arguments, NULL);
    return status;
}
