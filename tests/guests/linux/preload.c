/* A library that makes tprof-vmm misbehave, or its host, in the way that a -D names. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/kvm.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef VCPU_MAKES_A_FOLDER
int ioctl(int fd, unsigned long request, void *argument)
{
    static int entries;

    if (request == KVM_RUN && ++entries == 100)
        syscall(SYS_mkdirat, -100 /* AT_FDCWD */, "escaped", 0700);
    return syscall(SYS_ioctl, fd, request, argument);
}
#endif

#ifdef SUPERVISOR_RUNS_A_PROGRAM
/* One of its threads receives the engine's reports. */
ssize_t recv(int fd, void *bytes, size_t length, int flags)
{
    char thread[16] = "";

    prctl(PR_GET_NAME, thread);
    if (!strcmp(thread, "reports"))
        execl("/bin/mkdir", "mkdir", "escaped", NULL);
    return syscall(SYS_recvfrom, fd, bytes, length, flags, NULL, NULL);
}
#endif

#ifdef NO_SECCOMP
/* As a container might. */
__attribute__((constructor)) static void hide_seccomp(void)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_seccomp, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };

    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, code });
}
#endif
