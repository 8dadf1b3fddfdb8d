/* Prints what a Multiboot or PVH loader handed over, and the MP table. It exits with 1 at the first
 * thing that breaks a specification. Offsets are the specifications' own, in bytes. */

#include <stdint.h>

#define U8(at) (*(volatile uint8_t *)(at))
#define U16(at) (*(volatile uint16_t *)(at))
#define U32(at) (*(volatile uint32_t *)(at))
#define U64(at) (*(volatile uint64_t *)(at))
#define REQUIRE(rule) require(rule, #rule)

extern char image_end[];

static void out(uint16_t port, uint8_t byte)
{
    __asm__ volatile("out %0, %1" : : "a"(byte), "Nd"(port));
}

static void print(const char *text)
{
    while (*text)
        out(0x3f8, *text++);
}

static void print_hex(const char *label, uint64_t number)
{
    print(label);
    for (int shift = 60; shift >= 0; shift -= 4)
        if (number >> shift || !shift)
            out(0x3f8, "0123456789abcdef"[number >> shift & 15]);
}

static void print_text(const char *label, uint32_t text)
{
    print(label);
    print((const char *)text);
    print("\n");
}

static void require(int holds, const char *rule)
{
    if (!holds) {
        print_text("broken: ", (uint32_t)rule);
        out(0xf4, 1);
    }
}

static uint8_t sum(uint32_t at, uint32_t length)
{
    uint8_t total = 0;
    while (length--)
        total += U8(at++);
    return total;
}

static void module(uint32_t start, uint32_t end, uint32_t name)
{
    static uint32_t taken = (uint32_t)image_end;
    REQUIRE(start % 4096 == 0 && start >= taken);
    taken = end;
    print("module [");
    while (start < end)
        out(0x3f8, U8(start++));
    print_text("] ", name);
}

static void region(uint32_t at)
{
    print_hex("memory ", U64(at));
    print_hex("+", U64(at + 8));
    print_hex(" type ", U32(at + 16));
    print("\n");
}

static void multiboot(uint32_t info)
{
    REQUIRE(U32(info) == (1 << 0 | 1 << 2 | 1 << 3 | 1 << 6 | 1 << 9));
    uint32_t volatile bios = 0x400;
    REQUIRE(U16(bios + 0x13) == U32(info + 4) && U16(bios + 0xe) == U32(info + 4) * 64);
    print_text("loader ", U32(info + 64));
    print_hex("lower ", U32(info + 4));
    print_hex(" upper ", U32(info + 8));
    print_text("\narguments ", U32(info + 16));
    for (uint32_t left = U32(info + 20), at = U32(info + 24); left--; at += 16)
        module(U32(at), U32(at + 4), U32(at + 8));
    for (uint32_t at = U32(info + 48); at < U32(info + 48) + U32(info + 44); at += U32(at) + 4)
        region(at + 4);
}

static void pvh(uint32_t info)
{
    REQUIRE(U32(info) == 0x336ec578 && U32(info + 4) == 1);
    uint32_t rsdp = U32(info + 32);
    REQUIRE(U64(rsdp) == U64("RSD PTR ") && sum(rsdp, 20) == 0);
    print_text("pvh\narguments ", U32(info + 24));
    for (uint32_t left = U32(info + 12), at = U32(info + 16); left--; at += 32)
        module(U32(at), U32(at) + U32(at + 8), U32(at + 16));
    for (uint32_t left = U32(info + 48), at = U32(info + 40); left--; at += 24)
        region(at);
}

static void mp_table(void)
{
    uint32_t pointer = 0xf0000;
    for (; U32(pointer) != U32("_MP_"); pointer += 16)
        REQUIRE(pointer < 0xffff0);
    REQUIRE(U8(pointer + 8) == 1 && sum(pointer, 16) == 0);

    uint32_t table = U32(pointer + 4), at = table + 44, local_apic = U32(table + 36);
    REQUIRE(U32(table) == U32("PCMP") && sum(table, U16(table + 4)) == 0);
    for (uint32_t left = U16(table + 34), type = 0; left--; at += type == 0 ? 20 : 8) {
        REQUIRE(U8(at) >= type && U8(at) <= 4);
        type = U8(at);
        if (type == 0) {
            REQUIRE(U8(at + 2) == (U32(local_apic + 0x30) & 0xff));
            print_hex("cpu ", U8(at + 1));
            print_hex(" flags ", U8(at + 3));
            print("\n");
        } else if (type == 2) {
            uint32_t io_apic = U32(at + 4);
            U32(io_apic) = 1;
            REQUIRE(U8(at + 2) == (U32(io_apic + 0x10) & 0xff));
            print_hex("ioapic ", io_apic);
            print("\n");
        }
    }
    REQUIRE(at == table + U16(table + 4));
}

int main(uint32_t eax, uint32_t ebx)
{
    uint32_t cr0, cr4;
    __asm__("mov %%cr0, %0; mov %%cr4, %1" : "=r"(cr0), "=r"(cr4));
    REQUIRE(cr0 == 0x11 && cr4 == 0);
    REQUIRE((__builtin_ia32_readeflags_u32() & (1 << 17 | 1 << 9 | 1 << 8)) == 0);
    if (eax == 0x2badb002)
        multiboot(ebx);
    else
        pvh(ebx);
    mp_table();
    return 0;
}
