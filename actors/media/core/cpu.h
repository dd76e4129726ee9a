// Which instructions the core uses. All files are compiled for the plainest processor, and a
// function marked AVX2 is called only where cpu_has_avx2(). Both ways give the same bytes.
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
#else
#define HAVE_AVX2 0
#endif

EXPORT bool cpu_has_avx2(void);

// For tests: while set, cpu_has_avx2() is false in the whole process.
EXPORT void cpu_force_portable(bool portable);
