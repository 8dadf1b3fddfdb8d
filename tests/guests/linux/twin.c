/*
 * Builds of this have equal headers. WORK names the one busy function, and STEP changes its code.
 * Without -DPLUGIN it is a program, which runs the plugins that it is given, or else its own WORK.
 */
#include <dlfcn.h>

#ifndef TURNS
#define TURNS 100000000
#endif

static volatile unsigned long sink;

__attribute__((noipa)) static void WORK(void)
{
    for (int i = 0; i < TURNS; i++)
        sink += STEP;
}

#ifdef PLUGIN
void run(void)
{
    WORK();
    sink++;
}
#else
int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        void *plugin = dlopen(argv[i], RTLD_NOW);
        ((void (*)(void))dlsym(plugin, "run"))();
        dlclose(plugin);
    }
    if (argc == 1)
        WORK();
    return 0;
}
#endif
