/* Loads a BPF program called count_down, and has the kernel run it many times. */
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    struct bpf_insn code[] = {
        {.code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_0, .imm = 1000},
        {.code = BPF_ALU64 | BPF_SUB | BPF_K, .dst_reg = BPF_REG_0, .imm = 1},
        {.code = BPF_JMP | BPF_JNE | BPF_K, .dst_reg = BPF_REG_0, .off = -2},
        {.code = BPF_JMP | BPF_EXIT},
    };
    union bpf_attr load = {
        .prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
        .insn_cnt = sizeof code / sizeof *code,
        .insns = (uintptr_t)code,
        .license = (uintptr_t) "MIT",
        .prog_name = "count_down",
    };
    static char packet[64];
    union bpf_attr run = {.test = {.data_size_in = sizeof packet, .data_in = (uintptr_t)packet}};
    run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    run.test.repeat = 100000;
    if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof run) < 0) {
        perror("bpf");
        return 1;
    }
    return 0;
}
