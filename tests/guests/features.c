/* Prints which of CMPXCHG16B and AVX the CPU offers. AVX counts only if it can be used. */
#include "runtime.h"

enum { CPUID_CX16 = 1 << 13, CPUID_XSAVE = 1 << 26, CPUID_AVX = 1 << 28 };
enum { CR4_OSFXSR = 1 << 9, CR4_OSXSAVE = 1 << 18 };
enum { XCR0_X87_SSE_AVX = 7, XSAVE_BYTES_WITH_AVX = 512 + 64 + 256 };

static int avx_works(void)
{
    uint64_t cr4, upper[2];
    __asm__ volatile("mov %%cr4, %0" : "=r"(cr4));
    __asm__ volatile("mov %0, %%cr4" : : "r"(cr4 | CR4_OSFXSR | CR4_OSXSAVE));
    __asm__ volatile("xsetbv" : : "a"(XCR0_X87_SSE_AVX), "d"(0), "c"(0));
    __asm__ volatile("vpcmpeqd %ymm0, %ymm0, %ymm0");
    /* KVM answers this from its own copy of XCR0, so it is right only if KVM saw the XSETBV. */
    uint32_t bytes = cpuid(0xd, 0).ebx;
    __asm__ volatile("vextractf128 $1, %%ymm0, %0" : "=m"(upper));
    return bytes == XSAVE_BYTES_WITH_AVX && (upper[0] & upper[1]) == UINT64_MAX;
}

int main(void)
{
    uint32_t features = cpuid(1, 0).ecx;
    print("features:");
    if (features & CPUID_CX16)
        print(" cx16");
    if (features & CPUID_XSAVE && features & CPUID_AVX)
        print(avx_works() ? " avx" : " broken-avx");
    print(".\n");
    return 0;
}
