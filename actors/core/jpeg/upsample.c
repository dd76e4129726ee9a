// libjpeg's triangle filter: 3/4 of the nearer sample and 1/4 of the farther, with its
// alternating rounding.
#include "../avx512.h"
#include "stages.h"

INLINE void widen(const uint8_t *restrict near, const uint8_t *restrict far, bool is_tall,
                  int count, uint8_t *restrict out) {
    uint16_t even_bias = is_tall ? 8 : 4, odd_bias = is_tall ? 7 : 8;
    for (; count > 0; count -= RUN, near += RUN, far += RUN, out += 2 * RUN) {
        for (int x = 0; x < RUN; x++) {
            uint16_t before = 3 * near[x - 1] + far[x - 1], after = 3 * near[x + 1] + far[x + 1];
            uint16_t here = 3 * (3 * near[x] + far[x]);
            out[2 * x] = (uint16_t)(here + before + even_bias) >> 4;
            out[2 * x + 1] = (uint16_t)(here + after + odd_bias) >> 4;
        }
    }
}

#if HAVE_AVX2
// Even and odd samples are summed apart, so that no byte leaves its place in the vector.
AVX2 static void widen_avx2(const uint8_t *near, const uint8_t *far, bool is_tall, int count,
                            uint8_t *out) {
    __m256i even_bias = _mm256_set1_epi16(is_tall ? 8 : 4),
            odd_bias = _mm256_set1_epi16(is_tall ? 7 : 8);
    for (int x = 0; x < count; x += 32) {
        __m256i pixels[2];
        for (int i = 0; i < 2; i++) {
#define PAIRS(row, at, weights)                                                \
    _mm256_maddubs_epi16(_mm256_loadu_si256((const void *)(row + x + i + at)), \
                         _mm256_set1_epi16(weights))
            __m256i even = _mm256_add_epi16(PAIRS(near, -1, 0x0903), PAIRS(far, -1, 0x0301));
            __m256i odd = _mm256_add_epi16(PAIRS(near, 0, 0x0309), PAIRS(far, 0, 0x0103));
            even = _mm256_srli_epi16(_mm256_add_epi16(even, even_bias), 4);
            odd = _mm256_slli_epi16(_mm256_srli_epi16(_mm256_add_epi16(odd, odd_bias), 4), 8);
            pixels[i] = even | odd;
        }
        __m256i low = _mm256_unpacklo_epi16(pixels[0], pixels[1]);
        __m256i high = _mm256_unpackhi_epi16(pixels[0], pixels[1]);
        _mm256_storeu_si256((void *)(out + 2 * x), _mm256_permute2x128_si256(low, high, 0x20));
        _mm256_storeu_si256((void *)(out + 2 * x + 32), _mm256_permute2x128_si256(low, high, 0x31));
    }
}
#endif

void upsample_wide(const uint8_t *near, const uint8_t *far, bool is_tall, int count, uint8_t *out) {
#if HAVE_AVX2
    if (cpu_has_avx2()) return widen_avx2(near, far, is_tall, count, out);
#endif
    widen(near, far, is_tall, count, out);
}

void upsample_tall(const uint8_t *near, const uint8_t *far, bool is_lower, int count,
                   uint8_t *out) {
    for (int x = 0; x < count; x++) out[x] = (3 * near[x] + far[x] + 1 + is_lower) >> 2;
}

void upsample_fourfold(const uint8_t *near, int count, uint8_t *out) {
    for (int x = 0; x < count; x++) memset(out + 4 * x, near[x], 4);
}
