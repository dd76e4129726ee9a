#include "cpu.h"

#include <stdatomic.h>

static atomic_bool is_forced_portable;

bool cpu_has_avx2(void) {
#if HAVE_AVX2
    return !is_forced_portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
    return false;
#endif
}

void cpu_force_portable(bool portable) { is_forced_portable = portable; }
