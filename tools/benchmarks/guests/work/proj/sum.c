#include <stdlib.h>

int sum(const char *numbers)
{
    int total = 0;
    for (char *end; *numbers; numbers = end)
        total += strtol(numbers, &end, 10);
    return total;
}
