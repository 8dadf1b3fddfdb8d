/* Ends with 1 if its CPU has VMX or SVM, and else with 0. */
#include "runtime.h"

int main(void)
{
    enum { VMX = 1 << 5, SVM = 1 << 2 };
    return cpuid(1, 0).ecx & VMX || cpuid(0x80000001, 0).ecx & SVM;
}
