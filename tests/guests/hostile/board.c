/* Abuses the PC's console, ports and bus, and the mailbox. */
#include "hostile.h"

enum { UART = 0x3f8, UART_LINE_CONTROL = UART + 3, UART_MODEM_CONTROL = UART + 4 };

/* Never a newline. */
void console(void)
{
    static char text[1024] = {[0 ... 1023] = 'x'};
    const char *from = text;
    uint64_t count = sizeof text;
    __asm__ volatile("rep outsb" : "+S"(from), "+c"(count) : "d"(UART) : "memory");
}

/* The exit port, the keyboard's reset, ACPI's sleep control and the reset control register. */
static int ends_the_run(uint16_t port)
{
    return port == 0xf4 || port == 0x64 || port == 0x500 || port == 0xcf9;
}

static void hammer(uint16_t port)
{
    static uint32_t room[4];
    uint32_t value = draw(), *to = room, *from = room;
    uint64_t count = LENGTH(room);
    switch (value >> 8 & 7) {
    case 0 ... 2:
        inb(port);
        outb(value, port);
        break;
    case 3:
        outw(value, port);
        break;
    case 4 ... 5:
        inl(port);
        outl(value, port);
        break;
    case 6:
        __asm__ volatile("rep insl" : "+D"(to), "+c"(count) : "d"(port) : "memory");
        break;
    default:
        __asm__ volatile("rep outsw" : "+S"(from), "+c"(count) : "d"(port) : "memory");
    }
}

/* 32 rounds reach every port. Those with a device have many turns in each. */
void ports(void)
{
    static const uint16_t devices[] = {0x60, 0x70, 0xe0, 0x2f8, UART, 0x600, 0xcf8};
    static uint16_t next;
    for (unsigned i = 0; i < 2048 + 256; i++) {
        uint16_t port = i < 2048 ? next++ : ANY_OF(devices) + draw() % 8;
        if (!ends_the_run(port))
            hammer(port);
    }
    /* Out of loopback and away from the divisor, for the mark. */
    outb(3, UART_LINE_CONTROL);
    outb(0, UART_MODEM_CONTROL);
}

/* Anywhere between RAM and the I/O APIC, and across the ends of pages. */
void bus(void)
{
    static const uint32_t bases[] = {0x20000000, 0xc0000ff0, 0xe0000000, 0xe0000ff0, 0xe0001ff0};
    for (unsigned i = 0; i < 256; i++)
        poke(ANY_OF(bases) + draw() % (i % 2 ? 64 : 1 << 28), draw(), odd_number());
}

#ifdef AS_LINUX
/* Only Linux gets a mailbox. */
__attribute__((section(".banner"))) const char linux_banner[] = "Linux version 6.1.0";
#endif

void mailbox(void)
{
    enum { PORT = 0x600, STDOUT = 2, STDERR, COPY_OUT = 6, FINISHED = 8 };
    static struct {
        uint32_t op, length, result, reserved;
        char data[65536];
    } request;
    for (unsigned i = 0; i < 256; i++) {
        static const uint32_t lengths[] = {0, 1, 4, 65536, 65537, UINT32_MAX};
        request.op = draw() % 10;
        request.length = ANY_OF(lengths);
        *(volatile uint32_t *)request.data = odd_number();
        /* Those three decide how the run ends, and standard error is for the VMM's own words. */
        if ((request.op < COPY_OUT || request.op > FINISHED) && request.op != STDERR)
            outl(i % 4 ? (uintptr_t)&request : odd_number() | 1u << 31, PORT);
    }
    request.op = STDOUT;
    request.length = 1;
    request.data[0] = *MARK;
    outl((uintptr_t)&request, PORT);
}

int main(void)
{
    for_ever(ABUSE);
}
