// Kernels that move pixels and leave their values.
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
