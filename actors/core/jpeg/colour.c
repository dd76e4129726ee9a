// YCbCr to RGB, with libjpeg's 16-bit fractions.
#include "../avx512.h"
#include "stages.h"

// Each factor without its nearest whole number, so that it fits 16 bits.
enum {
    CR_RED = 91881 - 65536,
    CB_GREEN = -22554,
    CR_GREEN = -46802 + 65536,
    CB_BLUE = 116130 - 2 * 65536,
    HALF = 32768,
};

#if HAVE_AVX2
AVX2 INLINE __m256i load(const uint8_t *at) { return _mm256_loadu_si256((const __m256i *)at); }

AVX2 INLINE void sixteen_pixels(__m256i y, __m256i cb, __m256i cr, __m256i rgb[3]) {
    cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128));
    cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
    __m256i red = _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(CR_RED / 2));
    __m256i blue = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(CB_BLUE / 2));
    __m256i factors = _mm256_set1_epi32(CR_GREEN << 16 | (uint16_t)CB_GREEN), green[2];
    for (int i = 0; i < 2; i++) {
        __m256i both = i ? _mm256_unpackhi_epi16(cb, cr) : _mm256_unpacklo_epi16(cb, cr);
        __m256i sum = _mm256_add_epi32(_mm256_madd_epi16(both, factors), _mm256_set1_epi32(HALF));
        green[i] = _mm256_srai_epi32(sum, 16);
    }
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, cr), red);
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, cr), _mm256_packs_epi32(green[0], green[1]));
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, cb), _mm256_add_epi16(cb, blue));
}

#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

// Each half of the vectors makes 48 bytes. As 3 and 16 have no common factor, one shuffle puts a
// channel's 16 bytes at their places within all three outputs, and blending picks them.
AVX2 INLINE void interleave(__m256i r, __m256i g, __m256i b, uint8_t *out) {
    r = _mm256_shuffle_epi8(r, BOTH_HALVES(0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10, 5));
    g = _mm256_shuffle_epi8(g, BOTH_HALVES(5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15, 10));
    b = _mm256_shuffle_epi8(b, BOTH_HALVES(10, 5, 0, 11, 6, 1, 12, 7, 2, 13, 8, 3, 14, 9, 4, 15));
    __m256i second = BOTH_HALVES(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0);
    __m256i third = BOTH_HALVES(0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0);
    __m256i start = _mm256_blendv_epi8(_mm256_blendv_epi8(r, g, second), b, third);
    __m256i middle = _mm256_blendv_epi8(_mm256_blendv_epi8(g, b, second), r, third);
    __m256i end = _mm256_blendv_epi8(_mm256_blendv_epi8(b, r, second), g, third);
    _mm256_storeu_si256((__m256i *)out, _mm256_permute2x128_si256(start, middle, 0x20));
    _mm256_storeu_si256((__m256i *)out + 1, _mm256_permute2x128_si256(end, start, 0x30));
    _mm256_storeu_si256((__m256i *)out + 2, _mm256_permute2x128_si256(middle, end, 0x31));
}

AVX2 static void convert_avx2(const uint8_t *ys, const uint8_t *cbs, const uint8_t *crs, int width,
                              uint8_t *rgb) {
    const __m256i zero = _mm256_setzero_si256();
    for (int start = 0; start < width; start += 32) {
        int x = MIN(start, width - 32);  // the last vector overlaps the one before
        __m256i y = load(ys + x), cb = load(cbs + x), cr = load(crs + x), low[3], high[3];
        sixteen_pixels(_mm256_unpacklo_epi8(y, zero), _mm256_unpacklo_epi8(cb, zero),
                       _mm256_unpacklo_epi8(cr, zero), low);
        sixteen_pixels(_mm256_unpackhi_epi8(y, zero), _mm256_unpackhi_epi8(cb, zero),
                       _mm256_unpackhi_epi8(cr, zero), high);
        interleave(_mm256_packus_epi16(low[0], high[0]), _mm256_packus_epi16(low[1], high[1]),
                   _mm256_packus_epi16(low[2], high[2]), rgb + 3 * x);
    }
}

// Here chroma is already about zero.
AVX512 INLINE void thirty_two_pixels(__m512i y, __m512i cb, __m512i cr, __m512i rgb[3]) {
    __m512i red = _mm512_mulhrs_epi16(cr, _mm512_set1_epi16(CR_RED / 2));
    __m512i blue = _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(CB_BLUE / 2));
    __m512i factors = _mm512_set1_epi32(CR_GREEN << 16 | (uint16_t)CB_GREEN), green[2];
    for (int i = 0; i < 2; i++) {
        __m512i both = i ? _mm512_unpackhi_epi16(cb, cr) : _mm512_unpacklo_epi16(cb, cr);
        __m512i sum = _mm512_add_epi32(_mm512_madd_epi16(both, factors), _mm512_set1_epi32(HALF));
        green[i] = _mm512_srai_epi32(sum, 16);
    }
    rgb[0] = _mm512_add_epi16(_mm512_add_epi16(y, cr), red);
    rgb[1] = _mm512_add_epi16(_mm512_sub_epi16(y, cr), _mm512_packs_epi32(green[0], green[1]));
    rgb[2] = _mm512_add_epi16(_mm512_add_epi16(y, cb), _mm512_add_epi16(cb, blue));
}

AVX512 static void convert_avx512(const uint8_t *ys, const uint8_t *cbs, const uint8_t *crs,
                                  int width, uint8_t *rgb) {
    const __m512i zero = _mm512_setzero_si512(), middle = _mm512_set1_epi16(128);
    const __m512i thirds = EACH_BYTE(43 * i), third = _mm512_set1_epi8(43);  // 3 * 43 % 64 is 1
    for (int start = 0; start < width; start += 64) {
        int x = MIN(start, width - 64);
        __m512i y = _mm512_loadu_si512(ys + x), cb = _mm512_loadu_si512(cbs + x);
        __m512i cr = _mm512_loadu_si512(crs + x), low[3], high[3], all[3], places = thirds;
        thirty_two_pixels(_mm512_unpacklo_epi8(y, zero),
                          _mm512_sub_epi16(_mm512_unpacklo_epi8(cb, zero), middle),
                          _mm512_sub_epi16(_mm512_unpacklo_epi8(cr, zero), middle), low);
        thirty_two_pixels(_mm512_unpackhi_epi8(y, zero),
                          _mm512_sub_epi16(_mm512_unpackhi_epi8(cb, zero), middle),
                          _mm512_sub_epi16(_mm512_unpackhi_epi8(cr, zero), middle), high);
        for (int c = 0; c < 3; c++, places = _mm512_sub_epi8(places, third))
            all[c] = _mm512_permutexvar_epi8(places, _mm512_packus_epi16(low[c], high[c]));
        for (int i = 0; i < 3; i++)
            _mm512_storeu_si512(rgb + 3 * x + 64 * i,
                                in_turns(all[i], all[(i + 1) % 3], all[(i + 2) % 3]));
    }
}
#endif

void colour_convert(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int width,
                    uint8_t *rgb) {
#if HAVE_AVX2
    if (width >= 64 && cpu_has_avx512()) return convert_avx512(y, cb, cr, width, rgb);
    if (width >= 32 && cpu_has_avx2()) return convert_avx2(y, cb, cr, width, rgb);
#endif
    for (int start = 0; start < width; start += RUN) {
        uint8_t planes[3][RUN];  // apart first, which the compiler can vectorise
        for (int x = 0; x < RUN; x++) {
            int16_t luma = y[start + x], blue = cb[start + x] - 128, red = cr[start + x] - 128;
            planes[0][x] = to_byte(luma + red + ((CR_RED * red + HALF) >> 16));
            planes[1][x] = to_byte(luma - red + ((CB_GREEN * blue + CR_GREEN * red + HALF) >> 16));
            planes[2][x] = to_byte(luma + 2 * blue + ((CB_BLUE * blue + HALF) >> 16));
        }
        for (int x = 0; x < MIN(RUN, width - start); x++)
            for (int c = 0; c < 3; c++) *rgb++ = planes[c][x];
    }
}
