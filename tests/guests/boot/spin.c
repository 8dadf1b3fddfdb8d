/* Spends 2^28 ticks of the TSC in main > outer > inner. A wait for the host's core counts little. */

static volatile unsigned long sink;

__attribute__((noipa)) static void inner(void)
{
    for (unsigned spent = 0, last = 0; spent < 1 << 28;) {
        unsigned now = __builtin_ia32_rdtsc();
        spent += now - last < 1 << 20 ? now - last : 1 << 20;
        last = now;
    }
}

__attribute__((noipa)) static void outer(void)
{
    inner();
    sink++;
}

int main(void)
{
    outer();
    return 0;
}
