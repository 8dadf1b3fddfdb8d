/* Stands in front of the emulated host's init, and keeps printing its threads' seccomp modes. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void print_thread(const char *path)
{
    char line[256], name[16] = "";
    int mode;
    FILE *status = fopen(path, "r");

    if (!status)
        return;
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "Name: %15s", name) != 1 && sscanf(line, "Seccomp: %d", &mode) == 1)
            printf(" %s=%d", name, mode);
    fclose(status);
}

int main(void)
{
    const char *init = getenv("REAL_INIT");
    glob_t threads;

    if (fork())
        return execl(init, init, NULL);
    for (;; usleep(100000)) {
        if (glob("/proc/1/task/*/status", 0, NULL, &threads))
            continue;
        printf("census:");
        for (size_t i = 0; i < threads.gl_pathc; i++)
            print_thread(threads.gl_pathv[i]);
        printf(";\n");
        fflush(stdout);
        globfree(&threads);
    }
}
