#include "workload.h"

enum { COUNT = 1000000, ROUNDS = 4 };

static uint32_t keys[COUNT];

static void sort(int low, int high)
{
    if (low >= high)
        return;
    uint32_t pivot = keys[(low + high) / 2];
    int left = low, right = high;
    while (left <= right) {
        while (keys[left] < pivot)
            left++;
        while (keys[right] > pivot)
            right--;
        if (left <= right) {
            uint32_t key = keys[left];
            keys[left++] = keys[right];
            keys[right--] = key;
        }
    }
    sort(low, right);
    sort(left, high);
}

uint64_t workload(void)
{
    uint64_t state = 1;
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < COUNT; i++)
            keys[i] = next_random(&state);
        sort(0, COUNT - 1);
    }
    return keys[COUNT / 2];
}
