// Kernels that move pixels and leave their values.
#include <float.h>

#include "kernel.h"

#if HAVE_AVX2
// Five pixels in each half. The sixteenth byte belongs to a pixel that is written later.
WIDE static int mirror_wide(const uint8_t *row, uint8_t *out, int width) {
    int x = 0;
    for (; x + 11 <= width; x += 10) {
        const uint8_t *end = row + 3 * (width - x);
        __m256i bytes = load_halves(end - 16, end - 31);
        bytes = SHUFFLE(bytes, 13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, -1);
        store_halves(out + 3 * x, out + 3 * x + 15, bytes);
    }
    return x;
}

AVX512 static bool mirror_avx512(Image from, Image to) {
    enum { RUN = 63 };  // bytes
    int last = 3 * to.width - RUN;
    __m512i order = EACH_BYTE(RUN - 3 - i / 3 * 3 + i % 3);
    for (int y = 0; y < to.height && last >= 0; y++)
        for (int start = 0; start < last + RUN; start += RUN) {
            int at = least(start, last);  // the last run may overlap the one before
            __m512i bytes = _mm512_maskz_loadu_epi8(first_bytes(RUN), row_of(from, y) + last - at);
            _mm512_mask_storeu_epi8(row_of(to, y) + at, first_bytes(RUN),
                                    _mm512_permutexvar_epi8(order, bytes));
        }
    return last >= 0;
}

// A pixel is read as four bytes, so the image's last is treated like the fill.
WIDE static int gather_wide(Image from, const int *offsets, const uint8_t *fill, uint8_t *out,
                            int width) {
    int last = (from.height - 1) * from.stride + 3 * (from.width - 1), x = 0;
    __m256i beyond = _mm256_set1_epi32(fill[0] | fill[1] << 8 | fill[2] << 16);
    const uint8_t *end = from.pixels + last;
    __m256i corner = _mm256_set1_epi32(end[0] | end[1] << 8 | end[2] << 16);
    for (; x + 8 <= width; x += 8) {
        __m256i at = load_32(offsets + x), is_last = _mm256_cmpeq_epi32(at, _mm256_set1_epi32(last));
        __m256i pixels = _mm256_mask_i32gather_epi32(_mm256_blendv_epi8(beyond, corner, is_last),
                                                     (const void *)from.pixels, at, ~(at | is_last), 1);
        store_24(out + 3 * x, SHUFFLE(pixels, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    }
    return x;
}
#endif

// Argument: whether left and right swap, and not top and bottom.
KERNEL(flip) {
    if (arguments[0] && IF_AVX512(mirror_avx512(from, to))) return true;
    for (int y = 0; y < to.height; y++) {
        uint8_t *row = row_of(from, y), *out = row_of(to, y);
        if (!arguments[0])
            memcpy(row_of(to, to.height - 1 - y), row, 3 * to.width);
        else
            for (int x = IF_WIDE(mirror_wide(row, out, to.width)); x < to.width; x++)
                memcpy(out + 3 * x, row + 3 * (to.width - 1 - x), 3);
    }
    return true;
}

// cv2.transform of each pixel's place, then cv2.remap with INTER_NEAREST.
// Arguments: the 2x3 matrix, and the colour beyond the edges.
KERNEL(affine_nearest) {
    int *offsets;
    if (from.height * from.stride > INT32_MAX || !SHARE(work, PART(offsets, to.width))) return false;
    float m[6];
    for (int i = 0; i < 6; i++) m[i] = (float)arguments[i];
    uint8_t fill[3] = {(uint8_t)arguments[6], (uint8_t)arguments[7], (uint8_t)arguments[8]};
    bool diagonal = fabsf(m[1]) <= FLT_EPSILON && fabsf(m[3]) <= FLT_EPSILON;
    for (int y = 0; y < to.height; y++) {
        for (int x = 0; x < to.width; x++) {
            float across = diagonal ? fmaf(x, m[0], m[2]) : fmaf(x, m[0], y * m[1]) + m[2];
            float down = diagonal ? fmaf(y, m[4], m[5]) : fmaf(x, m[3], y * m[4]) + m[5];
            bool near = (fabsf(across) < 0x1p22f) & (fabsf(down) < 0x1p22f);
            unsigned column = nearest(near ? across : -1), row = nearest(near ? down : -1);
            bool inside = (column < (unsigned)from.width) & (row < (unsigned)from.height);
            offsets[x] = inside ? (int)(row * (unsigned)from.stride + 3 * column) : -1;
        }
        uint8_t *out = row_of(to, y);
        for (int x = IF_WIDE(gather_wide(from, offsets, fill, out, to.width)); x < to.width; x++)
            memcpy(out + 3 * x, offsets[x] < 0 ? fill : from.pixels + offsets[x], 3);
    }
    return true;
}
