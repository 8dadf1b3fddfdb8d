/* Stops after every instruction of main -> outer -> inner -> getppid. At each stop it writes the
 * registers of the interrupted code and of its signal handler, and waits for a byte. */
#define _GNU_SOURCE
#include <signal.h>
#include <unistd.h>

#define TRAP_FLAG "0x100"

static void handler(int signal, siginfo_t *info, void *context) {
    static const int order[] = {REG_RIP, REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI,
                                REG_RDI, REG_RBP, REG_RSP, REG_R8,  REG_R9,  REG_R10,
                                REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    long registers[2][17] = {0};
    for (int i = 0; i < 17; i++)
        registers[0][i] = ((ucontext_t *)context)->uc_mcontext.gregs[order[i]];
    __asm__ volatile("lea 0(%%rip), %0; mov %%rbp, %1; mov %%rsp, %2"
                     : "=a"(registers[1][0]), "=c"(registers[1][7]), "=d"(registers[1][8]));
    char byte;
    if (write(1, registers, sizeof registers) < 0 || read(0, &byte, 1) < 1)
        _exit(0);
}

__attribute__((noipa)) int inner(void) { return getppid() + INCREMENT; }

__attribute__((noipa)) int outer(void) { return inner() + 1; }

int main(void) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
    sigaction(SIGTRAP, &action, 0);
    __asm__ volatile("pushf; orq $" TRAP_FLAG ", (%rsp); popf; nop");
    outer();
    for (;;)
        ;
}
