/* Runs from a copy of its own code, as programs do that want it in huge pages. */

#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "spin.h"

extern char _init[], etext[];

static __attribute__((noipa)) void middle(const char *name)
{
    name_task(name);
    FOR_A_WHILE inner_spin(TURNS);
}

static void move_code(int flags, int file)
{
    /* Amid mremap the code is in no page, and has no name. */
    name_task("moving");
    char *start = (char *)((long)_init & -4096);
    size_t size = (etext - start + 4095) & -4096;
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, flags, file, 0);
    CHECK(copy != MAP_FAILED);
    memcpy(copy, start, size);
    __builtin___clear_cache(copy, copy + size);
    CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

int main(void)
{
    move_code(MAP_PRIVATE | MAP_ANONYMOUS, -1);
    middle("anonymous");
    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, 16 << 20) == 0);
    move_code(MAP_SHARED, file);
    middle("in_a_file");
    return 0;
}
