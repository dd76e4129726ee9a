#include "kernel.h"

#include <stdlib.h>

// Under AddressSanitizer, nothing but what was asked for may be touched.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
enum { GAP = 64 };
#else
#define ASAN_POISON_MEMORY_REGION(at, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(at, size) ((void)0)
enum { GAP = 0 };
#endif

enum { CACHE_LINE = 64 };

void *buffer_reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->memory);
        buffer->size = round_up(size, CACHE_LINE);
        buffer->memory = aligned_alloc(CACHE_LINE, buffer->size);
    }
    if (!buffer->memory) {
        buffer->size = 0;
        return NULL;
    }
    ASAN_POISON_MEMORY_REGION(buffer->memory, buffer->size);
    ASAN_UNPOISON_MEMORY_REGION(buffer->memory, size);
    return buffer->memory;
}

bool buffer_share(Buffer *buffer, const Part *parts, int count) {
    size_t size = 0;
    for (int i = 0; i < count; i++) size += round_up(parts[i].size + GAP, CACHE_LINE);
    uint8_t *next = buffer_reserve(buffer, size);
    if (!next) return false;
    memset(next, 0, size);
    for (int i = 0; i < count; i++) {
        memcpy(parts[i].pointer, &next, sizeof next);
        ASAN_POISON_MEMORY_REGION(next + parts[i].size, GAP);
        next += round_up(parts[i].size + GAP, CACHE_LINE);
    }
    return true;
}

#if HAVE_AVX2
WIDE static int round_wide(const float *values, uint8_t *bytes, int count) {
    int at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i whole[4];
        for (int i = 0; i < 4; i++)
            whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + at + 8 * i));
        store_32(bytes + at, pack_32(whole));
    }
    return at;
}

AVX512 static bool round_avx512(const float *values, uint8_t *bytes, int count) {
    __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), v[4];
    for (int start = 0; count >= 64 && start < count; start += 64) {
        int at = least(start, count - 64);  // the last vector overlaps the one before
        for (int i = 0; i < 4; i++) v[i] = _mm512_cvtps_epi32(_mm512_loadu_ps(values + at + 16 * i));
        __m512i all =
            _mm512_packus_epi16(_mm512_packs_epi32(v[0], v[1]), _mm512_packs_epi32(v[2], v[3]));
        _mm512_storeu_si512(bytes + at, _mm512_permutexvar_epi32(order, all));
    }
    return count >= 64;
}
#endif

void round_row(const float *values, uint8_t *bytes, int count) {
    if (IF_AVX512(round_avx512(values, bytes, count))) return;
    for (int at = IF_WIDE(round_wide(values, bytes, count)); at < count; at++)
        bytes[at] = nearest_byte(values[at]);
}
