/* Runs single instructions on the real CPU. oracle.rs has the records that it reads and writes. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define CODE ((char *)0x10000000)
#define SIZE 8192
#define DATA (CODE + SIZE)
#define GS_BASE 0x100
#define TRAP_FLAG 0x100
/* Offsets in an XSAVE area. */
#define XMM 160
#define XSTATE_BV 512
#define YMM_HIGH 576

enum { MEMORY_FOLLOWS = 1, PUSHES_FLAGS = 2 };

static struct {
    uint64_t general[16], ip, rflags, data_hash, note;
    char vectors[16][2][16];
} cpu;

static const int GENERAL[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
static char stack[1 << 17], *writable_code;
static int has_avx, is_running;

static void receive(void *into, size_t length) {
    for (ssize_t got; length > 0; into = (char *)into + got, length -= got)
        if ((got = read(0, into, length)) <= 0)
            syscall(SYS_exit, got != 0);
}

static void start(greg_t *regs, char *xsave) {
    receive(&cpu, sizeof cpu);
    if (cpu.note & MEMORY_FOLLOWS) {
        receive(writable_code, SIZE);
        receive(DATA, SIZE);
    }
    for (int i = 0; i < 16; i++) {
        regs[GENERAL[i]] = cpu.general[i];
        memcpy(xsave + XMM + 16 * i, cpu.vectors[i][0], 16);
        if (has_avx)
            memcpy(xsave + YMM_HIGH + 16 * i, cpu.vectors[i][1], 16);
    }
    if (has_avx)
        xsave[XSTATE_BV] |= 6;
    regs[REG_RIP] = cpu.ip;
    regs[REG_EFL] = cpu.rflags | TRAP_FLAG;
}

static void finish(int signal, greg_t *regs, char *xsave) {
    for (int i = 0; i < 16; i++) {
        cpu.general[i] = regs[GENERAL[i]];
        memcpy(cpu.vectors[i][0], xsave + XMM + 16 * i, 16);
        if (has_avx)
            memcpy(cpu.vectors[i][1], xsave + YMM_HIGH + 16 * i, 16);
        for (int lane = 0; has_avx && lane < 2; lane++)
            if (!(xsave[XSTATE_BV] & 2 << lane))
                memset(cpu.vectors[i][lane], 0, 16);
    }
    if (signal == SIGTRAP && cpu.note & PUSHES_FLAGS)
        ((char *)regs[REG_RSP])[1] &= ~(TRAP_FLAG >> 8);
    cpu.ip = regs[REG_RIP];
    cpu.rflags = regs[REG_EFL] & ~TRAP_FLAG;
    cpu.note = signal == SIGTRAP ? 0 : signal;
    cpu.data_hash = 0;
    for (int i = 0; i < SIZE / 8; i++)
        cpu.data_hash = (cpu.data_hash << 7 | cpu.data_hash >> 57) * 0x9e3779b97f4a7c15 + ((uint64_t *)DATA)[i];
    if (write(1, &cpu, sizeof cpu) != sizeof cpu)
        syscall(SYS_exit, 1);
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
    (void)info;
    /* A return from a signal would keep the flags NT and ID, which POPF may have set. */
    __asm__ volatile("lea -128(%rsp), %rsp; pushq $0x202; popfq; lea 128(%rsp), %rsp");
    /* A repeated string instruction traps after each element. */
    int is_repeating = (uint64_t)state->gregs[REG_RIP] == cpu.ip && (uint64_t)state->gregs[REG_RCX] != cpu.general[1];
    if (is_running && signal == SIGTRAP && is_repeating)
        return;
    if (is_running)
        finish(signal, state->gregs, (char *)state->fpregs);
    start(state->gregs, (char *)state->fpregs);
    is_running = 1;
}

int main(void) {
    int code = memfd_create("code", 0), fixed = MAP_FIXED_NOREPLACE;
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    int signals[] = {SIGTRAP, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    has_avx = __builtin_cpu_supports("avx");
    if (ftruncate(code, SIZE) || mmap(CODE, SIZE, PROT_READ | PROT_EXEC, MAP_SHARED | fixed, code, 0) != CODE ||
        mmap(DATA, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0) != DATA)
        return 1;
    writable_code = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, code, 0);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, 0);
    for (int i = 0; i < 5; i++)
        sigaction(signals[i], &action, 0);
    syscall(SYS_arch_prctl, ARCH_SET_GS, GS_BASE);
    __builtin_trap();
}
