// Which instructions the core uses. All files are compiled for the plainest processor, and a
// function marked AVX2 or AVX512 is called only where the processor has that. All ways give the
// same bytes.
#pragma once

#include <stdbool.h>

// What Python may call. Every other symbol stays inside the library.
#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#if defined(__x86_64__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
// As from Ice Lake and Zen 4 on, which can pick any bytes from a whole vector.
#define AVX512_FEATURES \
    "avx2,fma,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vbmi2"
#define AVX512 __attribute__((target(AVX512_FEATURES)))
#define IF_AVX512(call) (cpu_has_avx512() ? (call) : 0)
#else
#define HAVE_AVX2 0
#define IF_AVX512(call) 0
#endif

EXPORT bool cpu_has_avx2(void);
EXPORT bool cpu_has_avx512(void);
bool cpu_gathers_quickly(void);  // with AVX-512

// For tests: the whole process keeps to portable C at 0, to AVX2 at 256, and to AVX-512 at 512.
EXPORT void cpu_limit_vectors(int bits);
