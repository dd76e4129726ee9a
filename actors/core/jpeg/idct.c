// libjpeg's accurate integer inverse DCT. It rounds only after each of its two passes, so its
// butterflies can be multiplied out into the matrices below without changing a bit.
#include <stdlib.h>

#include "stages.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

// Output i is even + odd, and output 7 - i is even - odd.
static const int16_t EVEN[4][4] = {
    // of inputs 0, 2, 4, 6
    {8192, 10703, 8192, 4433},
    {8192, 4433, -8192, -10704},
    {8192, -4433, -8192, 10704},
    {8192, -10703, 8192, -4433},
};
static const int16_t ODD[4][4] = {
    // of inputs 1, 3, 5, 7
    {11363, 9633, 6437, 2260},
    {9633, -2259, -11362, -6436},
    {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};

enum {
    COLUMN_SHIFT = 11,
    COLUMN_BIAS = 1 << (COLUMN_SHIFT - 1),
    ROW_SHIFT = 18,
    ROW_BIAS = (1 << (ROW_SHIFT - 1)) + (128 << ROW_SHIFT),
    // While a column's magnitudes add up to no more, the first pass gives less than 2^14, and
    // none of libjpeg-turbo's 16-bit sums overflows. 8-bit pixels give less than this.
    LARGEST_COLUMN = 2900,
};

void quantiser_build(Quantiser *quantiser, const uint16_t *steps) {
    for (int i = 0; i < 64; i++) {
        quantiser->step[i] = steps[i];
        quantiser->cap[i] = LARGEST_COLUMN / MAX(steps[i], 1) + 1;
    }
}

// Transforms the eight columns, and writes them as rows. Laid out for the compiler to vectorise.
INLINE void pass(int16_t values[8][8], int bias, int shift) {
    int16_t out[8][8];
    for (int i = 0; i < 4; i++) {
#pragma GCC unroll 1
        for (int x = 0; x < 8; x++) {
            int32_t even = bias, odd = 0;
            for (int j = 0; j < 4; j++) {
                even += EVEN[i][j] * values[2 * j][x];
                odd += ODD[i][j] * values[2 * j + 1][x];
            }
            out[i][x] = (even + odd) >> shift;
            out[7 - i][x] = (even - odd) >> shift;
        }
    }
    for (int y = 0; y < 8; y++)
        for (int x = 0; x < 8; x++) values[y][x] = out[x][y];
}

static bool idct_block(const int16_t *block, const Quantiser *q, uint8_t *samples, size_t stride) {
    int16_t values[8][8];
    int32_t sums[8] = {0}, largest = 0;
    for (int y = 0; y < 8; y++) {
#pragma GCC unroll 1
        for (int x = 0; x < 8; x++) {
            int32_t value = block[y * PAIR_ROW + x] * (int16_t)q->step[8 * y + x];
            sums[x] += abs(value);
            values[y][x] = value;
        }
    }
    for (int x = 0; x < 8; x++) largest = MAX(largest, sums[x]);
    if (largest > LARGEST_COLUMN) return false;
    pass(values, COLUMN_BIAS, COLUMN_SHIFT);
    pass(values, ROW_BIAS, ROW_SHIFT);
    uint8_t bytes[8][8];
    for (int y = 0; y < 8; y++)
        for (int x = 0; x < 8; x++) bytes[y][x] = to_byte(values[y][x]);
    for (int y = 0; y < 8; y++) memcpy(samples + y * stride, bytes[y], 8);
    return true;
}

#if HAVE_AVX2
INLINE int32_t two(const int16_t *factors) { return factors[1] * 65536 | (uint16_t)factors[0]; }

AVX2 INLINE __m256i repeat_avx2(__m128i row) { return _mm256_broadcastsi128_si256(row); }
AVX512 INLINE __m512i repeat_avx512(__m128i row) { return _mm512_broadcast_i32x4(row); }

// A row of coefficients, which leaves zeros behind.
AVX2 INLINE __m256i take_avx2(int16_t *at) {
    __m256i row = _mm256_loadu_si256((void *)at);
    _mm256_storeu_si256((void *)at, _mm256_setzero_si256());
    return row;
}
AVX512 INLINE __m512i take_avx512(int16_t *at) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(take_avx2(at)), take_avx2(at + PAIR), 1);
}

// Two rows of samples from each block, which come in the order 0 1 2 3 7 6 5 4.
AVX2 INLINE void put_avx2(__m256i bytes, uint8_t *at, size_t stride) {
    __m128i order = _mm_setr_epi8(0, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12);
    bytes = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(bytes, repeat_avx2(order)), 0xD8);
    _mm256_storeu2_m128i((void *)(at + stride), (void *)at, bytes);
}
AVX512 INLINE void put_avx512(__m512i bytes, uint8_t *at, size_t stride) {
    const int64_t first = 0x0405060703020100, next = 0x0808080808080808;
    __m512i order = first + next * _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    bytes = _mm512_permutexvar_epi8(order, bytes);
    _mm256_storeu_si256((void *)at, _mm512_castsi512_si256(bytes));
    _mm256_storeu_si256((void *)(at + stride), _mm512_extracti64x4_epi64(bytes, 1));
}

#define TARGET AVX2
#define Vector __m256i
#define V(intrinsic) _mm256_##intrinsic
#define NAMED(function) function##_avx2
#include "idct_vectors.h"

#define TARGET AVX512
#define Vector __m512i
#define V(intrinsic) _mm512_##intrinsic
#define NAMED(function) function##_avx512
#include "idct_vectors.h"
#endif

bool idct_pairs(int16_t *coefficients, int pairs, const Quantiser *quantiser, uint8_t *samples,
                size_t stride) {
#if HAVE_AVX2
    int even = cpu_has_avx512() ? pairs & ~1 : 0;
    if (even && !idct_avx512(coefficients, even, quantiser, samples, stride)) return false;
    if (cpu_has_avx2())
        return idct_avx2(coefficients + even * PAIR, pairs - even, quantiser, samples + 16 * even,
                         stride);
#endif
    for (int i = 0; i < 2 * pairs; i++) {
        const int16_t *block = coefficients + i / 2 * PAIR + i % 2 * 8;
        if (!idct_block(block, quantiser, samples + 8 * i, stride)) return false;
    }
    memset(coefficients, 0, sizeof *coefficients * PAIR * pairs);
    return true;
}
