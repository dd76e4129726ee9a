// Bicubic resizing with a = -0.75 and repeated edges, in integers: across and then down.
// Weights have 14 bits after the point. The values between the passes have 6, and are not clipped.
#include "kernel.h"

enum { WEIGHT_BITS = 14, ACROSS_SHIFT = WEIGHT_BITS - 6, DOWN_SHIFT = WEIGHT_BITS + 6 };

// Taps beyond an edge give their weight to the outermost pixel.
typedef struct {
    int first;
    union {
        int16_t weights[4];
        int32_t pairs[2];
    };
} Taps;

// Pixel `at` has its centre at `at + centre`.
INLINE Taps taps_at(int at, Scaling s, double centre) {
    double place = (s.wanted_from + at + centre) * s.before / s.after - centre;
    double whole = floor(place), t = place - whole, u = 1 - t;
    double exact[4] = {-0.75 * t * u * u, (1.25 * t - 2.25) * t * t + 1,
                       (1.25 * u - 2.25) * u * u + 1, -0.75 * u * t * t};
    int start = (int)whole - 1 - s.given_from;
    Taps taps = {.first = clamp(start, 0, s.given - 1)};
    for (int i = 0; i < 4; i++)
        taps.weights[clamp(start + i, 0, s.given - 1) - taps.first] +=
            nearest((float)(exact[i] * (1 << WEIGHT_BITS)));
    return taps;
}

// Sixteen values of a row, whose first two taps lie within 64 bytes.
typedef struct {
    uint16_t places[16][2];  // from `start`
    int32_t pairs[2][16];
    _Alignas(64) int start;
} Window;

typedef struct {
    Taps *taps;
    Window *windows;         // or NULL
    int32_t (*pairs)[2][8];  // by two pixels, pair of taps, and four places for each pixel
    int width;
} Columns;

#if HAVE_AVX2
// Rounds the sum of two pairs of taps.
#define WEIGHED(V, first, first_weights, second, second_weights, shift)             \
    V##srai_epi32(V##add_epi32(V##add_epi32(V##madd_epi16(first, first_weights),    \
                                            V##madd_epi16(second, second_weights)), \
                               V##set1_epi32(1 << (shift - 1))),                    \
                  shift)

// A vector of bytes from twice as many of each row, in the order in which packing leaves them.
#define DOWN(Vector, V, rows, at, taps)                                                        \
    ({                                                                                         \
        Vector w0 = V##set1_epi32(taps.pairs[0]), w1 = V##set1_epi32(taps.pairs[1]), words[2]; \
        for (int i = 0; i < 2; i++) {                                                          \
            Vector v[4];                                                                       \
            for (int j = 0; j < 4; j++) v[j] = ((const Vector *)(rows[j] + at))[i];            \
            words[i] = V##packs_epi32(WEIGHED(V, V##unpacklo_epi16(v[0], v[1]), w0,            \
                                              V##unpacklo_epi16(v[2], v[3]), w1, DOWN_SHIFT),  \
                                      WEIGHED(V, V##unpackhi_epi16(v[0], v[1]), w0,            \
                                              V##unpackhi_epi16(v[2], v[3]), w1, DOWN_SHIFT)); \
        }                                                                                      \
        V##packus_epi16(words[0], words[1]);                                                   \
    })

// Four pixels at a time, so up to three beyond the row.
WIDE static bool across_wide(const uint8_t *padded, int16_t *sums, Columns columns) {
    for (int x = 0; x < columns.width; x += 4) {
        __m256i two[2];
        for (int i = 0; i < 2; i++) {
            const Taps *taps = columns.taps + x + 2 * i;
            int32_t (*pairs)[8] = columns.pairs[x / 2 + i];
            __m256i bytes = load_halves(padded + 3 * taps[0].first, padded + 3 * taps[1].first);
            __m256i a = SHUFFLE(bytes, 0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
            __m256i b = SHUFFLE(bytes, 6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
            two[i] = WEIGHED(_mm256_, a, load_32(pairs[0]), b, load_32(pairs[1]), ACROSS_SHIFT);
        }
        __m256i four = _mm256_permute4x64_epi64(_mm256_packs_epi32(two[0], two[1]), 0xD8);
        four = SHUFFLE(four, 0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, -1, -1, -1, -1);
        store_halves(sums + 3 * x, sums + 3 * x + 6, four);
    }
    return true;
}

WIDE static int down_wide(int16_t *const *restrict rows, Taps taps, uint8_t *restrict out,
                          int count) {
    for (int at = 0; at + 32 <= count; at += 32)
        store_32(out + at, _mm256_permute4x64_epi64(DOWN(__m256i, _mm256_, rows, at, taps), 0xD8));
    return count / 32 * 32;
}

// False if the row shrinks too much.
static bool find_windows(Columns columns) {
    for (int x = 0, at = 0; x < columns.width; x++)
        for (int c = 0; c < 3; c++, at++) {
            Window *window = columns.windows + at / 16;
            if (at % 16 == 0) window->start = 3 * columns.taps[x].first;
            int place = 3 * columns.taps[x].first + c - window->start;
            if (place + 3 >= 64) return false;
            for (int i = 0; i < 2; i++) {
                window->places[at % 16][i] = place + 3 * i;
                window->pairs[i][at % 16] = columns.taps[x].pairs[i];
            }
        }
    return true;
}

AVX512 INLINE __m512i in_order(__m512i packed) {
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}

AVX512 static bool across_avx512(const uint8_t *padded, int16_t *sums, Columns columns) {
    const Window *w = columns.windows;
    for (int at = 0; at < 3 * columns.width; at += 32) {
        __m512i halves[2], v[2];
        for (int i = 0; i < 2; i++, w++) {
            for (int j = 0; j < 2; j++)
                v[j] = _mm512_maskz_permutexvar_epi8(EVERY_SECOND, _mm512_load_si512(w->places),
                                                     _mm512_loadu_si512(padded + w->start + 6 * j));
            halves[i] = WEIGHED(_mm512_, v[0], _mm512_load_si512(w->pairs[0]), v[1],
                                _mm512_load_si512(w->pairs[1]), ACROSS_SHIFT);
        }
        _mm512_store_si512(sums + at, in_order(_mm512_packs_epi32(halves[0], halves[1])));
    }
    return true;
}

AVX512 static bool down_avx512(int16_t *const *restrict rows, Taps taps, uint8_t *restrict out,
                               int count) {
    for (int at = 0; at < count; at += 64)
        _mm512_mask_storeu_epi8(out + at, first_bytes(count - at),
                                in_order(DOWN(__m512i, _mm512_, rows, at, taps)));
    return true;
}
#endif

INLINE int weighed(int a, int b, int c, int d, const int16_t w[4], int shift) {
    return (a * w[0] + b * w[1] + c * w[2] + d * w[3] + (1 << (shift - 1))) >> shift;
}

static void across(const uint8_t *padded, int16_t *sums, Columns columns) {
    if (columns.windows && IF_AVX512(across_avx512(padded, sums, columns))) return;
    if (IF_WIDE(across_wide(padded, sums, columns))) return;
    for (int x = 0; x < columns.width; x++) {
        const uint8_t *v = padded + 3 * columns.taps[x].first;
        for (int c = 0; c < 3; c++, v++)
            *sums++ = weighed(v[0], v[3], v[6], v[9], columns.taps[x].weights, ACROSS_SHIFT);
    }
}

static void down(int16_t *const rows[4], Taps taps, uint8_t *restrict out, int count) {
    if (IF_AVX512(down_avx512(rows, taps, out, count))) return;
    for (int i = IF_WIDE(down_wide(rows, taps, out, count)); i < count; i++)
        out[i] =
            clamp(weighed(rows[0][i], rows[1][i], rows[2][i], rows[3][i], taps.weights, DOWN_SHIFT),
                  0, 255);
}

// Argument: where a pixel's centre lies. That is 0.5, or 0 as in TensorFlow 1.
KERNEL(resize_cubic) {
    Columns columns = {.width = to.width};
    uint8_t *padded;
    int16_t *ring;
    size_t pitch = round_up(3 * to.width + 12, 64);
    if (!SHARE(work, PART(columns.taps, to.width + 3), PART(columns.pairs, to.width / 2 + 2),
               PART(columns.windows, pitch / 16), PART(padded, 3 * from.width + 72),
               PART(ring, 4 * pitch)))
        return false;
    for (int x = 0; x < to.width; x++) {
        columns.taps[x] = taps_at(x, scaling_across(from, to), arguments[0]);
        for (int i = 0; i < 8; i++)
            columns.pairs[x / 2][i / 4][x % 2 * 4 + i % 4] = columns.taps[x].pairs[i / 4];
    }
    if (!IF_AVX512(find_windows(columns))) columns.windows = NULL;
    for (int y = 0, ready = 0; y < to.height; y++) {
        Taps taps = taps_at(y, scaling_down(from, to), arguments[0]);
        int16_t *rows[4];
        for (int i = 0, source = taps.first; i < 4; i++, source++) {
            rows[i] = ring + source % 4 * pitch;
            if (source < ready || source >= from.height) continue;
            memcpy(padded, row_of(from, source), 3 * from.width);
            across(padded, rows[i], columns);
            ready = source + 1;
        }
        down(rows, taps, row_of(to, y), 3 * to.width);
    }
    return true;
}
