// From bytes to the floats of torchvision's ToTensor and Normalize.
#include "../kernels/kernel.h"

typedef float Tables[3][256];

#if HAVE_AVX2
// A float's four bytes are looked up apart, 64 pixels at a time, and then put together.
AVX512 static bool planes_avx512(Image from, float *planes, Tables tables, bool is_far) {
    uint8_t bytes[3][4][256];
    for (int c = 0; c < 3; c++)
        for (int level = 0; level < 256; level++)
            for (int i = 0; i < 4; i++) bytes[c][i][level] = ((uint8_t *)&tables[c][level])[i];
    for (int c = 0; c < 3; c++) {
        __m512i t[4][4];
        memcpy(t, bytes[c], sizeof t);
        // Unpacking works within quarters, so the pixels are dealt to those.
        __m512i order = EACH_BYTE((3 * (i % 16 / 4 * 16 + i / 16 * 4 + i % 4) + c) % 64);
        for (int y = 0; y < from.height; y++) {
            float *out = planes + ((size_t)c * from.height + y) * from.width;
            for (int x = 0; x < from.width; x += 64) {
                __m512i v[4];
                for (int i = 0; i < 3; i++)
                    v[i] = _mm512_maskz_loadu_epi8(first_bytes(3 * (from.width - x) - 64 * i),
                                                   row_of(from, y) + 3 * (size_t)x + 64 * i);
                __m512i levels =
                    _mm512_permutexvar_epi8(order, in_turns(v[c], v[(c + 2) % 3], v[(c + 1) % 3]));
                for (int i = 0; i < 4; i++)
                    v[i] =
                        _mm512_mask_blend_epi8(_mm512_movepi8_mask(levels),
                                               _mm512_permutex2var_epi8(t[i][0], levels, t[i][1]),
                                               _mm512_permutex2var_epi8(t[i][2], levels, t[i][3]));
                __m512i low[] = {_mm512_unpacklo_epi8(v[0], v[1]),
                                 _mm512_unpacklo_epi8(v[2], v[3])};
                __m512i high[] = {_mm512_unpackhi_epi8(v[0], v[1]),
                                  _mm512_unpackhi_epi8(v[2], v[3])};
                v[0] = _mm512_unpacklo_epi16(low[0], low[1]),
                v[1] = _mm512_unpackhi_epi16(low[0], low[1]);
                v[2] = _mm512_unpacklo_epi16(high[0], high[1]),
                v[3] = _mm512_unpackhi_epi16(high[0], high[1]);
                bool streams = is_far && x + 64 <= from.width && (uintptr_t)out % 64 == 0;
                for (int i = 0; i < 4; i++)
                    if (streams)
                        _mm512_stream_si512((void *)(out + x + 16 * i), v[i]);
                    else
                        _mm512_mask_storeu_epi8(out + x + 16 * i,
                                                first_bytes(4 * (from.width - x - 16 * i)), v[i]);
            }
        }
    }
    _mm_sfence();
    return true;
}
#endif

// Looks each level up. `to` holds floats without gaps. Arguments: whether they are a plane for
// each channel, whether they should pass the cache by, and then the Tables.
KERNEL(floats) {
    float *restrict out = (float *)to.pixels;
    float (*tables)[256] = (void *)(arguments + 2);
    from = joined(from);
    if (arguments[0] && IF_AVX512(planes_avx512(from, out, tables, arguments[1]))) return true;
    size_t next_pixel = arguments[0] ? 1 : 3,
           next_channel = arguments[0] ? (size_t)from.height * from.width : 1;
    for (int y = 0; y < from.height; y++) {
        const uint8_t *row = row_of(from, y);
        for (int x = 0; x < from.width; x++, out += next_pixel)
            for (int c = 0; c < 3; c++) out[c * next_channel] = tables[c][row[3 * x + c]];
    }
    return true;
}
