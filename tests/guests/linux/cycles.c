/*
 * cycles user | cycles kernel   spends three seconds in that mode
 * cycles self                   samples its own cycles, and reads them with RDPMC too
 */
#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { PERIOD = 10000000, PERIODS = 128, PAGE = 4096 };

static char buffer[1 << 20];

static void in_user_mode(void)
{
    for (volatile int i = 0; i < 2000000; i++) {
    }
}

static void in_the_kernel(void)
{
    int zero = open("/dev/zero", O_RDONLY);
    for (int i = 0; i < 10 && read(zero, buffer, sizeof buffer) > 0; i++) {
    }
    close(zero);
}

static void repeat(void (*work)(void), double seconds)
{
    for (clock_t end = clock() + seconds * CLOCKS_PER_SEC; clock() < end;)
        work();
}

/* The recipe is that of perf_event_open(2). */
static uint64_t read_with_rdpmc(volatile struct perf_event_mmap_page *page)
{
    uint32_t lock;
    int64_t count;
    do {
        lock = page->lock;
        int unused = 64 - page->pmc_width;
        count = page->offset;
        count += (int64_t)(__builtin_ia32_rdpmc(page->index - 1) << unused) >> unused;
    } while (page->lock != lock);
    return count;
}

static int count_samples(const struct perf_event_mmap_page *page)
{
    int samples = 0;
    for (uint64_t at = 0; at < page->data_head;) {
        const struct perf_event_header *record = (const void *)page + PAGE + at;
        samples += record->type == PERF_RECORD_SAMPLE;
        at += record->size;
    }
    return samples;
}

static int measure_self(void)
{
    struct perf_event_attr attr = {.size = sizeof attr, .sample_period = PERIOD};
    int fd = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    struct perf_event_mmap_page *page = mmap(0, 65 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED || !page->cap_user_rdpmc || !page->index) {
        perror("no counter to read");
        return 1;
    }
    uint64_t before, after;
    /* A length of time would hold few periods on a slow or busy host. */
    do {
        in_user_mode();
        if (read(fd, &before, sizeof before) < 0)
            return 1;
    } while (before < PERIODS * PERIOD);
    uint64_t direct = read_with_rdpmc(page);
    if (read(fd, &after, sizeof after) < 0)
        return 1;
    printf("rdpmc is %s\n", before && before <= direct && direct <= after ? "right" : "wrong");
    printf("samples %d\n", count_samples(page));
    printf("periods %lu\n", after / PERIOD);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    if (!strcmp(argv[1], "self"))
        return measure_self();
    repeat(strcmp(argv[1], "user") ? in_the_kernel : in_user_mode, 3);
    return 0;
}
