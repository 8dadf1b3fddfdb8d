/* All that init knows of arm64 and of 32-bit Arm (A32, EABI): its entry and its system calls. */
#pragma once

#include <stdint.h>

#ifdef __aarch64__
#define BY_WIDTH(wide, narrow) wide
#else
#define BY_WIDTH(wide, narrow) narrow
#endif

enum system_call {
    SYS_dup3 = BY_WIDTH(24, 358),
    SYS_fcntl = BY_WIDTH(25, 55),
    SYS_ioctl = BY_WIDTH(29, 54),
    SYS_mknodat = BY_WIDTH(33, 324),
    SYS_mkdirat = BY_WIDTH(34, 323),
    SYS_unlinkat = BY_WIDTH(35, 328),
    SYS_symlinkat = BY_WIDTH(36, 331),
    SYS_umount2 = BY_WIDTH(39, 52),
    SYS_mount = BY_WIDTH(40, 21),
    SYS_statfs = BY_WIDTH(43, 99),
    SYS_chdir = BY_WIDTH(49, 12),
    SYS_fchdir = BY_WIDTH(50, 133),
    SYS_chroot = BY_WIDTH(51, 61),
    SYS_fchmodat = BY_WIDTH(53, 333),
    SYS_openat = BY_WIDTH(56, 322),
    SYS_close = BY_WIDTH(57, 6),
    SYS_pipe2 = BY_WIDTH(59, 359),
    SYS_getdents64 = BY_WIDTH(61, 217),
    SYS_read = BY_WIDTH(63, 3),
    SYS_write = BY_WIDTH(64, 4),
    SYS_pread64 = BY_WIDTH(67, 180),
    SYS_sendfile = BY_WIDTH(71, 239),
    SYS_ppoll = BY_WIDTH(73, 336),
    SYS_signalfd4 = BY_WIDTH(74, 355),
    SYS_vmsplice = BY_WIDTH(75, 343),
    SYS_readlinkat = BY_WIDTH(78, 332),
    SYS_sync = BY_WIDTH(81, 36),
    SYS_timerfd_create = BY_WIDTH(85, 350),
    SYS_timerfd_settime = BY_WIDTH(86, 353),
    SYS_utimensat = BY_WIDTH(88, 348),
    SYS_exit_group = BY_WIDTH(94, 248),
    SYS_waitid = BY_WIDTH(95, 280),
    SYS_delete_module = BY_WIDTH(106, 129),
    SYS_ptrace = BY_WIDTH(117, 26),
    SYS_kill = BY_WIDTH(129, 37),
    SYS_rt_sigprocmask = BY_WIDTH(135, 175),
    SYS_reboot = BY_WIDTH(142, 88),
    SYS_setsid = BY_WIDTH(157, 66),
    SYS_getpid = BY_WIDTH(172, 20),
    SYS_socket = BY_WIDTH(198, 281),
    SYS_munmap = BY_WIDTH(215, 91),
    SYS_clone = BY_WIDTH(220, 120),
    SYS_execve = BY_WIDTH(221, 11),
    SYS_mmap = BY_WIDTH(222, 192),
    SYS_mlockall = BY_WIDTH(230, 152),
    SYS_wait4 = BY_WIDTH(260, 114),
    SYS_finit_module = BY_WIDTH(273, 379),
    SYS_renameat2 = BY_WIDTH(276, 382),
    SYS_statx = BY_WIDTH(291, 397),
    SYS_fsopen = 430,
};

enum { O_DIRECTORY = 040000, O_NOFOLLOW = 0100000, O_LARGEFILE = 0400000 };

/* With 32 bits the call is mmap2. */
enum { MMAP_OFFSET_UNIT = BY_WIDTH(1, 4096) };

#define REGISTER(number) BY_WIDTH("x", "r") #number
/* The low 32 bits of an asm statement's first operand. */
#define WORD_OPERAND BY_WIDTH("%w0", "%0")

/* Calls `function` with the stack that the kernel made: argc, the arguments, the variables. */
#define ENTRY_POINT(function) \
    __asm__(".pushsection .text; .globl _start; _start: mov " REGISTER(0) ", sp; bl " #function \
            "; .popsection")

/* A failure is a negative error number. */
static inline long system_call(enum system_call number, long a, long b, long c, long d, long e,
                               long f)
{
    register long r0 __asm__(REGISTER(0)) = a, r1 __asm__(REGISTER(1)) = b;
    register long r2 __asm__(REGISTER(2)) = c, r3 __asm__(REGISTER(3)) = d;
    register long r4 __asm__(REGISTER(4)) = e, r5 __asm__(REGISTER(5)) = f;
    register long which __asm__(BY_WIDTH("x8", "r7")) = number;
    __asm__ volatile("svc #0"
                     : "+r"(r0)
                     : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(which)
                     : "memory");
    return r0;
}

#define DISKS_NEED "VIRTIO_MMIO and VIRTIO_BLK"
