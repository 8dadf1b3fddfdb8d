/* All that init knows of x86-64: its entry and its system calls. */
#pragma once

#include <stdint.h>

enum system_call {
    SYS_read = 0,
    SYS_write = 1,
    SYS_close = 3,
    SYS_mmap = 9,
    SYS_munmap = 11,
    SYS_rt_sigprocmask = 14,
    SYS_ioctl = 16,
    SYS_pread64 = 17,
    SYS_getpid = 39,
    SYS_sendfile = 40,
    SYS_socket = 41,
    SYS_clone = 56,
    SYS_execve = 59,
    SYS_wait4 = 61,
    SYS_kill = 62,
    SYS_fcntl = 72,
    SYS_chdir = 80,
    SYS_fchdir = 81,
    SYS_ptrace = 101,
    SYS_setsid = 112,
    SYS_statfs = 137,
    SYS_mlockall = 151,
    SYS_chroot = 161,
    SYS_sync = 162,
    SYS_mount = 165,
    SYS_umount2 = 166,
    SYS_reboot = 169,
    SYS_ioperm = 173,
    SYS_delete_module = 176,
    SYS_getdents64 = 217,
    SYS_exit_group = 231,
    SYS_waitid = 247,
    SYS_openat = 257,
    SYS_mkdirat = 258,
    SYS_mknodat = 259,
    SYS_unlinkat = 263,
    SYS_symlinkat = 266,
    SYS_readlinkat = 267,
    SYS_fchmodat = 268,
    SYS_ppoll = 271,
    SYS_vmsplice = 278,
    SYS_utimensat = 280,
    SYS_timerfd_create = 283,
    SYS_timerfd_settime = 286,
    SYS_signalfd4 = 289,
    SYS_dup3 = 292,
    SYS_pipe2 = 293,
    SYS_finit_module = 313,
    SYS_renameat2 = 316,
    SYS_statx = 332,
    SYS_fsopen = 430,
};

enum { O_DIRECTORY = 0200000, O_NOFOLLOW = 0400000, O_LARGEFILE = 0 };

/* Calls `function` with the stack that the kernel made: argc, the arguments, the variables. */
#define ENTRY_POINT(function) \
    __asm__(".pushsection .text; .globl _start; _start: mov %rsp, %rdi; call " #function \
            "; .popsection")

/* A failure is a negative error number. */
static inline long system_call(enum system_call number, long a, long b, long c, long d, long e,
                               long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    long result = number;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return result;
}

#define DISKS_NEED "PCI_MSI, VIRTIO_PCI and VIRTIO_BLK"
