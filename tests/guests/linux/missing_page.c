/*
 * Takes standard input from the mailbox as init does, while the page for a reply comes and goes.
 * The input is 32-bit words that count up. Prints by how many words the count jumped.
 */

#include <stdint.h>
#include <stdio.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PORT = 0x600, READ_STDIN = 4, PAGE = 4096, UNANSWERED = INT32_MIN };

/* The header and the first word of data end one page. The second word starts the next. */
static volatile struct request {
    uint32_t op, length;
    int32_t result;
    uint32_t serial, data[2];
} *request;

static int32_t read_two_words(uint32_t serial)
{
    *request = (struct request){READ_STDIN, 4, UNANSWERED, serial, {8, 0}};
    outl((uintptr_t)request, PORT);
    return request->result;
}

int main(void)
{
    char *pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    request = (void *)(pages + PAGE - 20);
    if (ioperm(PORT, 4, 1))
        return 1;

    /* Init is to have filled the pipe and gone to sleep. */
    uint32_t serial = 1u << 31;
    do
        sleep(1);
    while (read_two_words(serial++) != 8);
    uint32_t last = request->data[1];

    madvise(pages + PAGE, PAGE, MADV_DONTNEED);
    request->result = UNANSWERED;
    request->serial = serial;
    request->data[0] = 8;
    outl((uintptr_t)request, PORT);
    if (request->result != UNANSWERED || read_two_words(serial) != 8)
        return 2;
    printf("%u words were lost\n", request->data[0] - last - 1);
    return 0;
}
