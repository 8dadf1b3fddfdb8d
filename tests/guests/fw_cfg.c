/* Prints what fw_cfg says of the machine. */
#include "runtime.h"

static uint64_t item(uint16_t selector, unsigned bytes)
{
    uint64_t value = 0;
    outw(selector, 0x510);
    for (unsigned index = 0; index < bytes; index++)
        value |= (uint64_t)inb(0x511) << 8 * index;
    return value;
}

int main(void)
{
    uint64_t signature = item(0, 4);
    print((const char *)&signature);
    print(" cpus "), print_u64(item(5, 2));
    print(" memory "), print_u64(item(3, 8));
    print(" files "), print_u64(item(0x19, 4));
    return 0;
}
