/* The part of runtime.c that is the same on every architecture. */

static void print_digits(uint64_t value, unsigned base)
{
    char text[sizeof "18446744073709551615"];
    char *first = text + sizeof text;
    *--first = '\0';
    do
        *--first = "0123456789abcdef"[value % base];
    while (value /= base);
    print(first);
}

void print_u64(uint64_t value)
{
    print_digits(value, 10);
}

void print_hex(uint64_t value)
{
    print("0x");
    print_digits(value, 16);
}
