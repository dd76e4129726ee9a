#include "cpu.h"

#include <stdatomic.h>

static atomic_int usable_bits;

bool cpu_has_avx2(void) { return usable_bits >= 256; }
bool cpu_has_avx512(void) { return usable_bits >= 512; }

#if HAVE_AVX2
#define HAS __builtin_cpu_supports

// Intel's fix for Downfall slows gathers on the processors that came before these instructions.
bool cpu_gathers_quickly(void) { return cpu_has_avx512() && HAS("avx512bf16"); }
#endif

static int widest_vectors(void) {
#if HAVE_AVX2
    __builtin_cpu_init();
    if (HAS("avx2") && HAS("bmi2") && HAS("fma"))
        return HAS("avx512vbmi") && HAS("avx512vbmi2") && HAS("avx512dq") && HAS("avx512vl") ? 512
                                                                                             : 256;
#endif
    return 0;
}

void cpu_limit_vectors(int bits) {
    usable_bits = bits < widest_vectors() ? bits : widest_vectors();
}

__attribute__((constructor)) static void use_all(void) { cpu_limit_vectors(512); }
