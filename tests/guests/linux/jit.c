/* Makes code at one address again and again. Each time, its task and its perf map name it alike. */

#define _GNU_SOURCE
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

#ifdef __x86_64__
/* push %rbp; mov %rsp, %rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret */
static const unsigned char loop[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff,
                                     0xcf, 0x75, 0xfb, 0x5d, 0xc3};
#else
/* 1: subs x0, x0, #1; b.ne 1b; ret */
static const unsigned loop[] = {0xf1000400, 0x54ffffe1, 0xd65f03c0};
#endif

static char *load(int flags, int file)
{
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, flags, file, 0);
    CHECK(code != MAP_FAILED);
    memcpy(code, loop, sizeof loop);
    __builtin___clear_cache(code, code + sizeof loop);
    return code;
}

/* Adds `others` lines for other addresses, and one that is none, before that of `code`. */
static void list(char *code, const char *name, int others)
{
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    CHECK(map);
    for (int index = 0; index < others; index++)
        fprintf(map, "%x 10 a function that no sample is ever in, number %d\n", 16 * index, index);
    fprintf(map, "no line\n%lx %zx %s\n", (long)code, sizeof loop, name);
    CHECK(fclose(map) == 0);
}

static __attribute__((noipa)) void run(char *code, const char *name)
{
    name_task(name);
    FOR_A_WHILE ((void (*)(long))code)(TURNS);
}

/* As process 1 of a namespace, with a /tmp of its own. */
static void contain(char *code, const char *name, int is_overlay)
{
    if (fork() == 0) {
        CHECK(unshare(CLONE_NEWPID | CLONE_NEWNS) == 0);
        CHECK(mount("tmpfs", "/tmp", "tmpfs", 0, NULL) == 0);
        if (is_overlay) {
            CHECK(chdir("/tmp") == 0);
            CHECK(!mkdir("l", 0700) && !mkdir("u", 0700) && !mkdir("w", 0700));
            CHECK(mount("overlay", "/tmp", "overlay", 0, "lowerdir=l,upperdir=u,workdir=w") == 0);
        }
        if (fork() == 0) {
            list(code, name, 0);
            run(code, name);
        }
        wait(NULL);
        exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

int main(void)
{
    char *code = load(MAP_PRIVATE | MAP_ANONYMOUS, -1);
    run(code, "unlisted");
    list(code, "first", 0);
    run(code, "first");
    /* The map then has more pages than one node of the kernel's tree holds. */
    list(code, "second", 5000);
    run(code, "second");
    contain(code, "contained", 0);
    contain(code, "overlaid", 1);

    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, 4096) == 0);
    char *shared = load(MAP_SHARED, file);
    list(shared, "in_memfd", 0);
    run(shared, "in_memfd");

    /* For `--symbols`, a map that was never in its place. */
    FILE *late = fopen("late.map", "w");
    CHECK(late && fprintf(late, "%lx %zx listed_late\n", (long)code, sizeof loop) > 0);
    return 0;
}
