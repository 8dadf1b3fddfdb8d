/*
 * A Linux command that takes turns: it answers each line of its input with a line of figures.
 *
 *   work               the nanoseconds that a fixed piece of arithmetic takes
 *   pipes              the same for round trips of a byte to a child, through two pipes
 *   crowd N            0, once N more threads sleep
 *   gaps               the TSC ticks that go missing, each time, from a loop that reads the clock
 *   enable, disable    0, once the `perf record` in its arguments has done so
 */

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

/* With the leaf, `main` and the C library's three frames of start-up code, a stack has 20. */
enum { DESCENT = 15 };
enum { ROUNDS = 40 * 1000 * 1000, GAPS = 101, LEAST_GAP = 4000, ROUND_TRIPS = 2000 };

static int to_perf[2], from_perf[2];

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t work(void)
{
    uint64_t start = now(), state = 1;
    for (int i = 0; i < ROUNDS; i++) {
        state = (state ^ state >> 29) * 0x9e3779b97f4a7c15;
        __asm__ volatile("" : "+r"(state));
    }
    return now() - start;
}

static uint64_t gaps(void)
{
    uint64_t found[GAPS], last = __rdtsc();
    for (int count = 0; count < GAPS;) {
        uint64_t before = last;
        last = __rdtsc();
        if (last - before > LEAST_GAP)
            found[count++] = last - before;
    }
    for (int i = 0; i < GAPS - 1; i++)
        printf("%lu ", found[i]);
    return found[GAPS - 1];
}

static uint64_t pipes(void)
{
    static int there[2], back[2];
    char byte = 0;
    if (!there[1] && !pipe(there) && !pipe(back) && fork() == 0) {
        close(there[1]);
        while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) {
        }
        _exit(0);
    }
    uint64_t start = now();
    for (int i = 0; i < ROUND_TRIPS; i++)
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
            exit(1);
    return now() - start;
}

static void *rest(void *unused)
{
    pause();
    return unused;
}

static uint64_t crowd(int count)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32 << 10);
    for (pthread_t thread; count--;)
        if (pthread_create(&thread, &small, rest, NULL))
            exit(1);
    return 0;
}

static uint64_t descend(int frames, uint64_t (*leaf)(void))
{
    return frames > 1 ? descend(frames - 1, leaf) : leaf();
}

static void start_perf(char **words)
{
    if (pipe(to_perf) || pipe(from_perf))
        exit(1);
    if (fork() == 0) {
        dup2(to_perf[0], STDIN_FILENO);
        dup2(from_perf[1], STDOUT_FILENO);
        execv(words[0], words);
        _exit(127);
    }
    close(from_perf[1]);
}

static uint64_t tell_perf(const char *line)
{
    char answer[sizeof "ack\n"];
    if (write(to_perf[1], line, strlen(line)) < 0 || read(from_perf[0], answer, sizeof answer) <= 0)
        exit(1);
    return 0;
}

int main(int count, char **words)
{
    char line[16];
    if (count > 1)
        start_perf(words + 1);
    while (fgets(line, sizeof line, stdin)) {
        uint64_t figure = !strcmp(line, "work\n")      ? descend(DESCENT, work)
                          : !strcmp(line, "gaps\n")    ? descend(DESCENT, gaps)
                          : !strcmp(line, "pipes\n")   ? pipes()
                          : !strncmp(line, "crowd ", 6) ? crowd(atoi(line + 6))
                                                       : tell_perf(line);
        printf("%lu\n", figure);
        fflush(stdout);
    }
    if (count > 1) {
        tell_perf("stop\n");
        wait(NULL);
    }
    return 0;
}
