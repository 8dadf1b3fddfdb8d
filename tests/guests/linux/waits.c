/*
 * Waits in known ways, and prints what it has measured as NAME=NANOSECONDS.
 *
 *   waits shares SECONDS     sleeps, reads a pipe and computes, by turns
 *   waits inode SECONDS      threads that contend for one file's lock, as "contender"
 *   waits futex SECONDS      a thread that waits for a mutex, as "locker"
 *   waits fsync SECONDS FILE small writes, each with its fsync, as "syncer"
 *   waits crowd SECONDS N    N threads that sleep, as "crowd"
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))

enum { MILLISECOND = 1000000 };

static uint64_t end;
static int file;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

#define TIMED(total, call) \
    do { \
        uint64_t start = now(); \
        call; \
        total += now() - start; \
    } while (0)

OWN_FRAME void nap(void)
{
    usleep(500000);
}

OWN_FRAME void ask(int to, int from)
{
    char byte = 0;
    if (write(to, &byte, 1) != 1 || read(from, &byte, 1) != 1)
        exit(1);
}

OWN_FRAME void compute(void)
{
    for (uint64_t until = now() + 200 * MILLISECOND; now() < until;)
        for (volatile int i = 0; i < 100000; i++) {
        }
}

static void shares(void)
{
    int questions[2], answers[2];
    if (pipe(questions) || pipe(answers))
        exit(1);
    if (!fork()) {
        prctl(PR_SET_NAME, "answerer");
        close(questions[1]);
        for (char byte; read(questions[0], &byte, 1) == 1;)
            if (usleep(300000) || write(answers[1], &byte, 1) != 1)
                break;
        _exit(0);
    }
    uint64_t napped = 0, asked = 0, computed = 0;
    prctl(PR_SET_NAME, "shares");
    while (now() < end) {
        TIMED(napped, nap());
        TIMED(asked, ask(questions[1], answers[0]));
        TIMED(computed, compute());
    }
    prctl(PR_SET_NAME, "waits");
    printf("nap=%lu ask=%lu compute=%lu\n", napped, asked, computed);
}

OWN_FRAME void *contend(void *unused)
{
    static char block[1 << 20];
    prctl(PR_SET_NAME, "contender");
    while (now() < end && pwrite(file, block, sizeof block, 0) > 0) {
    }
    return unused;
}

OWN_FRAME void *lock(void *unused)
{
    prctl(PR_SET_NAME, "locker");
    pthread_mutex_lock(&mutex);
    return unused;
}

static void *rest(void *unused)
{
    pause();
    return unused;
}

static void run_threads(void *(*body)(void *), int count)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    for (pthread_t thread; count--;)
        if (pthread_create(&thread, &small, body, NULL))
            exit(1);
    while (now() < end)
        usleep(100000);
}

OWN_FRAME void sync_often(const char *path)
{
    static char block[4096];
    uint64_t synced = 0;
    file = open(path, O_WRONLY | O_CREAT, 0600);
    prctl(PR_SET_NAME, "syncer");
    while (now() < end && write(file, block, sizeof block) > 0)
        TIMED(synced, fsync(file));
    printf("fsync=%lu\n", synced);
}

int main(int argc, char **argv)
{
    end = now() + atof(argv[2]) * 1000 * MILLISECOND;
    if (!strcmp(argv[1], "shares")) {
        shares();
    } else if (!strcmp(argv[1], "inode")) {
        file = memfd_create("shared", 0);
        run_threads(contend, 6);
    } else if (!strcmp(argv[1], "futex")) {
        pthread_mutex_lock(&mutex);
        run_threads(lock, 1);
    } else if (!strcmp(argv[1], "fsync")) {
        sync_often(argv[3]);
    } else {
        prctl(PR_SET_NAME, "crowd");
        run_threads(rest, atoi(argv[3]));
        printf("ready\n");
        fflush(stdout);
        sleep(atoi(argv[2]));
    }
}
