// As normalize.c, for an RGB image that is smaller than its planes. The rest becomes zeros.
#include "kernel.h"

#if HAVE_AVX2
// Every store goes past the cache: one plain store would make it read the whole line.
WIDE INLINE void stream(float *at, float value) {
    int bits;
    memcpy(&bits, &value, sizeof bits);
    _mm_stream_si32((int *)at, bits);
}

WIDE INLINE void stream_zeros(float *out, float *end) {
    for (; out < end && (uintptr_t)out % 32; out++) stream(out, 0);
    for (; end - out >= 8; out += 8) _mm256_stream_ps(out, _mm256_setzero_ps());
    for (; out < end; out++) stream(out, 0);
}

WIDE INLINE void stream_row(const uint8_t *bytes, float *out, int width, float offset, float scale) {
    int x = 0;
    for (; x < width && (uintptr_t)(out + x) % 32; x++)
        stream(out + x, (bytes[3 * x] - offset) * scale);
    for (; x + 11 <= width; x += 8) {  // a load may reach two pixels further
        __m256i values = SHUFFLE(load_halves(bytes + 3 * x, bytes + 3 * x + 12), 0, -1, -1, -1, 3,
                                 -1, -1, -1, 6, -1, -1, -1, 9, -1, -1, -1);
        __m256 centred = _mm256_sub_ps(_mm256_cvtepi32_ps(values), _mm256_set1_ps(offset));
        _mm256_stream_ps(out + x, _mm256_mul_ps(centred, _mm256_set1_ps(scale)));
    }
    for (; x < width; x++) stream(out + x, (bytes[3 * x] - offset) * scale);
}

WIDE static bool padded_wide(Image image, float *out, size_t rows, size_t columns,
                             const float *offsets, const float *scales) {
    for (int y = 0; y < image.height; y++)
        for (int c = 0; c < 3; c++) {
            float *row = out + (c * rows + y) * columns;
            stream_row(row_of(image, y) + c, row, image.width, offsets[c], scales[c]);
            stream_zeros(row + image.width, row + columns);
        }
    for (int c = 0; c < 3; c++)
        stream_zeros(out + (c * rows + image.height) * columns, out + (c + 1) * rows * columns);
    _mm_sfence();
    return true;
}
#endif

EXPORT void normalize_padded(uint8_t *bytes, int height, int width, float *out, int rows,
                             int columns, const float *offsets, const float *scales) {
    Image image = {bytes, 3 * (size_t)width, height, .width = width};
    if (IF_WIDE(padded_wide(image, out, rows, columns, offsets, scales))) return;
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < rows; y++, out += columns) {
            int x = 0;
            for (; y < height && x < width; x++)
                out[x] = (row_of(image, y)[3 * x + c] - offsets[c]) * scales[c];
            memset(out + x, 0, (columns - x) * sizeof *out);
        }
}
