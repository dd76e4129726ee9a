// libjpeg's accurate integer inverse DCT. It rounds only after each of its two passes, so its
// butterflies can be multiplied out into the matrices below without changing a bit.
#include <stdlib.h>

#include "jpeg_stages.h"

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

#if HAVE_AVX2  // Each half of a vector works on one block of the pair.

#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

AVX2 INLINE int32_t two(const int16_t *factors) {
    return factors[1] * 65536 | (uint16_t)factors[0];
}

// `a` and `b` each interleave two inputs.
AVX2 INLINE __m256i dot(__m256i a, __m256i b, __m256i a_factors, __m256i b_factors) {
    return _mm256_add_epi32(_mm256_madd_epi16(a, a_factors), _mm256_madd_epi16(b, b_factors));
}

AVX2 INLINE __m256i times(__m256i a, const int16_t *factors) {
    return _mm256_madd_epi16(a, _mm256_set1_epi32(two(factors)));
}

// Four columns, from their rows 0 and 4, 2 and 6, 1 and 3, 5 and 7.
AVX2 INLINE void four_columns(__m256i r04, __m256i r26, __m256i r13, __m256i r57, __m256i out[8]) {
    for (int i = 0; i < 2; i++) {
        __m256i base = times(r04, (int16_t[]){EVEN[i][0], EVEN[i][2]});
        __m256i turn = times(r26, (int16_t[]){EVEN[i][1], EVEN[i][3]});
        base = _mm256_add_epi32(base, _mm256_set1_epi32(COLUMN_BIAS));
        for (int mirrored = 0; mirrored < 2; mirrored++) {
            int y = mirrored ? 3 - i : i;
            __m256i even = mirrored ? _mm256_sub_epi32(base, turn) : _mm256_add_epi32(base, turn);
            __m256i odd = _mm256_add_epi32(times(r13, ODD[y]), times(r57, ODD[y] + 2));
            out[y] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), COLUMN_SHIFT);
            out[7 - y] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), COLUMN_SHIFT);
        }
    }
}

AVX2 INLINE __m256i for_each_output(const int16_t matrix[4][4], int j) {
    return _mm256_broadcastsi128_si256(_mm_setr_epi32(two(matrix[0] + j), two(matrix[1] + j),
                                                      two(matrix[2] + j), two(matrix[3] + j)));
}

AVX2 INLINE __m256i repeat_inputs(__m256i row, int a, int b) {
    return _mm256_shuffle_epi8(row, _mm256_set1_epi32(a * 0x202 + b * 0x2020000 + 0x1000100));
}

// Needs no transposition. The outputs come in the order 0 1 2 3 7 6 5 4.
AVX2 INLINE __m256i one_row(__m256i row) {
    __m256i even = dot(repeat_inputs(row, 0, 2), repeat_inputs(row, 4, 6), for_each_output(EVEN, 0),
                       for_each_output(EVEN, 2));
    __m256i odd = dot(repeat_inputs(row, 1, 3), repeat_inputs(row, 5, 7), for_each_output(ODD, 0),
                      for_each_output(ODD, 2));
    even = _mm256_add_epi32(even, _mm256_set1_epi32(ROW_BIAS));
    return _mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(even, odd), ROW_SHIFT),
                              _mm256_srai_epi32(_mm256_sub_epi32(even, odd), ROW_SHIFT));
}

AVX2 INLINE __m256i for_both(const uint16_t *row) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)row));
}

AVX2 static bool idct_pairs_avx2(int16_t *coefficients, int pairs, const Quantiser *q,
                                 uint8_t *samples, size_t stride) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i in_order = BOTH_HALVES(0, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12);
    __m256i largest = zero;
    for (int pair = 0; pair < pairs; pair++, coefficients += PAIR, samples += 16) {
        __m256i r[8], left[8], right[8], sums = zero;
        for (int y = 0; y < 8; y++) {
            __m256i *at = (__m256i *)coefficients + y, row = _mm256_loadu_si256(at);
            __m256i size = _mm256_min_epu16(_mm256_abs_epi16(row), for_both(q->cap + 8 * y));
            size = _mm256_mullo_epi16(size, for_both(q->step + 8 * y));
            sums = _mm256_add_epi16(sums, size);
            r[y] = _mm256_sign_epi16(size, row);
            _mm256_storeu_si256(at, zero);
        }
        largest = _mm256_max_epu16(largest, sums);
        four_columns(_mm256_unpacklo_epi16(r[0], r[4]), _mm256_unpacklo_epi16(r[2], r[6]),
                     _mm256_unpacklo_epi16(r[1], r[3]), _mm256_unpacklo_epi16(r[5], r[7]), left);
        four_columns(_mm256_unpackhi_epi16(r[0], r[4]), _mm256_unpackhi_epi16(r[2], r[6]),
                     _mm256_unpackhi_epi16(r[1], r[3]), _mm256_unpackhi_epi16(r[5], r[7]), right);
#pragma GCC unroll 4
        for (int y = 0; y < 8; y += 2) {
            __m256i upper = one_row(_mm256_packs_epi32(left[y], right[y]));
            __m256i lower = one_row(_mm256_packs_epi32(left[y + 1], right[y + 1]));
            __m256i bytes = _mm256_shuffle_epi8(_mm256_packus_epi16(upper, lower), in_order);
            _mm256_storeu2_m128i((__m128i *)(samples + (y + 1) * stride),
                                 (__m128i *)(samples + y * stride),
                                 _mm256_permute4x64_epi64(bytes, 0xD8));
        }
    }
    __m256i excess = _mm256_subs_epu16(largest, _mm256_set1_epi16(LARGEST_COLUMN));
    return _mm256_testz_si256(excess, excess);
}
#endif

bool idct_pairs(int16_t *coefficients, int pairs, const Quantiser *quantiser, uint8_t *samples,
                size_t stride) {
#if HAVE_AVX2
    if (cpu_has_avx2()) return idct_pairs_avx2(coefficients, pairs, quantiser, samples, stride);
#endif
    for (int i = 0; i < 2 * pairs; i++) {
        const int16_t *block = coefficients + i / 2 * PAIR + i % 2 * 8;
        if (!idct_block(block, quantiser, samples + 8 * i, stride)) return false;
    }
    memset(coefficients, 0, sizeof *coefficients * PAIR * pairs);
    return true;
}
