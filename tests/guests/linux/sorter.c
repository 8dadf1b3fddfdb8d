/* Spends its time in the C library, and in a function that the library calls. */

#include "spin.h"

static __attribute__((noipa)) int order(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

static __attribute__((noipa)) void sort_many(void)
{
    static int numbers[1000];
    for (int index = 0; index < 1000; index++)
        numbers[index] = rand();
    qsort(numbers, 1000, sizeof *numbers, order);
    sink++;
}

int main(void)
{
    name_task("sorting");
    FOR_A_WHILE sort_many();
    name_task("sorter");
    return 0;
}
