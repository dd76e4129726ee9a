// libjpeg's triangle filter: 3/4 of the nearer sample and 1/4 of the farther, with its
// alternating rounding. The loops are written for the compiler to vectorise.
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
AVX2 static void widen_avx2(const uint8_t *near, const uint8_t *far, bool is_tall, int count,
                            uint8_t *out) {
    widen(near, far, is_tall, count, out);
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
