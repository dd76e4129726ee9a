// cv2.resize with INTER_LINEAR: weights of 11 bits, across and then down.
#include "kernel.h"

typedef struct {
    int first;
    int16_t weights[2];
} Tap;

// OpenCV gives all the weight to the outermost pixel across, but not down.
INLINE Tap tap_at(int index, Scaling s, bool across) {
    int before = s.before;
    float place = (float)((s.wanted_from + index + 0.5) * (1 / ((double)s.after / before)) - 0.5);
    int first = (int)floorf(place);
    float share = place - first;
    if (across && (first < 0 || first >= before - 1)) first = clamp(first, 0, before - 1), share = 0;
    return (Tap){first - s.given_from, {nearest((1 - share) * 2048), nearest(share * 2048)}};
}

// Sixteen values of a row, whose pairs of source bytes lie within 64.
typedef struct {
    uint16_t places[16][2];  // from `start`
    int16_t weights[16][2];
    _Alignas(64) int start;
} Window;

typedef struct {
    Window *windows;  // or NULL
    int *offsets;
    int16_t (*weights)[8];  // a pixel's two, once for each channel
    int width;
    int inside;  // so many pixels may read eight bytes at their offset
} Columns;

#if HAVE_AVX2
WIDE static int across_wide(const uint8_t *row, int16_t *sums, Columns columns) {
    int x = 0;
    for (; x + 4 <= columns.inside; x += 4) {
        __m256i pairs[2];
        for (int i = 0; i < 2; i++) {
            const int *at = columns.offsets + x + i;
            __m256i bytes = _mm256_blend_epi32(
                _mm256_castsi128_si256(_mm_loadl_epi64((const void *)(row + at[0]))),
                _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)(row + at[2]))), 0xF0);
            bytes = SHUFFLE(bytes, 0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
            __m256i weights = load_halves(columns.weights[x + i], columns.weights[x + i + 2]);
            pairs[i] = _mm256_srli_epi32(_mm256_madd_epi16(bytes, weights), 4);
        }
        __m256i four = _mm256_packs_epi32(pairs[0], pairs[1]);
        four = SHUFFLE(four, 0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, -1, -1, -1, -1);
        store_halves(sums + 3 * x, sums + 3 * x + 6, four);
    }
    return x;
}

WIDE static int down_wide(int16_t *const rows[2], Tap tap, uint8_t *out, int count) {
    __m256i upper = _mm256_set1_epi16(tap.weights[0]), lower = _mm256_set1_epi16(tap.weights[1]);
    const int16_t *above = rows[0], *below = rows[1];
    int at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i sums[2];
        for (int i = 0; i < 2; i++) {
            sums[i] = _mm256_add_epi16(_mm256_mulhi_epi16(load_32(above + at + 16 * i), upper),
                                       _mm256_mulhi_epi16(load_32(below + at + 16 * i), lower));
            sums[i] = _mm256_mulhrs_epi16(sums[i], _mm256_set1_epi16(1 << 13));
        }
        store_32(out + at, _mm256_permute4x64_epi64(_mm256_packus_epi16(sums[0], sums[1]), 0xD8));
    }
    return at;
}

// False if the row is too short or shrinks too much.
static bool find_windows(Columns columns, int source_bytes) {
    if (source_bytes < 64) return false;
    for (int x = 0, at = 0; x < columns.width; x++)
        for (int c = 0; c < 3; c++, at++) {
            Window *window = columns.windows + at / 16;
            if (at % 16 == 0) window->start = least(columns.offsets[x], source_bytes - 64);
            int left = columns.offsets[x] + c - window->start;
            int right = columns.weights[x][1] ? left + 3 : left;
            if (right >= 64) return false;
            window->places[at % 16][0] = left, window->places[at % 16][1] = right;
            memcpy(window->weights[at % 16], columns.weights[x], 4);
        }
    return true;
}

AVX512 static bool across_avx512(const uint8_t *row, int16_t *sums, const Window *w, int count) {
    __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), halves[2];
    for (int at = 0; at < count; at += 32) {
        for (int i = 0; i < 2; i++, w++) {
            __m512i pairs = _mm512_maskz_permutexvar_epi8(EVERY_SECOND, _mm512_load_si512(w->places),
                                                          _mm512_loadu_si512(row + w->start));
            halves[i] = _mm512_srli_epi32(_mm512_madd_epi16(pairs, _mm512_load_si512(w->weights)), 4);
        }
        __m512i both = _mm512_packs_epi32(halves[0], halves[1]);
        _mm512_store_si512(sums + at, _mm512_permutexvar_epi64(order, both));
    }
    return true;
}

AVX512 static bool down_avx512(int16_t *const rows[2], Tap tap, uint8_t *out, int count) {
    __m512i upper = _mm512_set1_epi16(tap.weights[0]), lower = _mm512_set1_epi16(tap.weights[1]);
    __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), sums[2];
    const __m512i *above = (void *)rows[0], *below = (void *)rows[1];
    for (int at = 0; at < count; at += 64) {
        for (int i = 0; i < 2; i++) {
            sums[i] = _mm512_add_epi16(_mm512_mulhi_epi16(*above++, upper),
                                       _mm512_mulhi_epi16(*below++, lower));
            sums[i] = _mm512_mulhrs_epi16(sums[i], _mm512_set1_epi16(1 << 13));
        }
        __m512i bytes = _mm512_permutexvar_epi64(order, _mm512_packus_epi16(sums[0], sums[1]));
        _mm512_mask_storeu_epi8(out + at, first_bytes(count - at), bytes);
    }
    return true;
}
#endif

INLINE void across(const uint8_t *row, int16_t *sums, Columns columns) {
    if (columns.windows && IF_AVX512(across_avx512(row, sums, columns.windows, 3 * columns.width)))
        return;
    for (int x = IF_WIDE(across_wide(row, sums, columns)); x < columns.width; x++) {
        const int16_t *weights = columns.weights[x];
        const uint8_t *left = row + columns.offsets[x], *right = weights[1] ? left + 3 : left;
        for (int c = 0; c < 3; c++)
            sums[3 * x + c] = (left[c] * weights[0] + right[c] * weights[1]) >> 4;
    }
}

INLINE void down(int16_t *const rows[2], Tap tap, uint8_t *restrict out, int count) {
    if (IF_AVX512(down_avx512(rows, tap, out, count))) return;
    for (int at = IF_WIDE(down_wide(rows, tap, out, count)); at < count; at++) {
        int sum = (rows[0][at] * tap.weights[0] >> 16) + (rows[1][at] * tap.weights[1] >> 16);
        out[at] = (sum + 2) >> 2;
    }
}

KERNEL(resize_linear) {
    Columns columns = {.width = to.width};
    int16_t *sums[2];  // of an even and an odd row
    int held[2] = {-1, -1}, count = 3 * to.width;
    size_t pitch = round_up(count + 2, 64);
    if (!SHARE(work, PART(columns.offsets, to.width), PART(columns.weights, to.width),
               PART(columns.windows, pitch / 16), PART(sums[0], pitch), PART(sums[1], pitch)))
        return false;
    for (int x = 0; x < to.width; x++) {
        Tap tap = tap_at(x, scaling_across(from, to), true);
        columns.offsets[x] = 3 * tap.first;
        for (int i = 0; i < 8; i++) columns.weights[x][i] = tap.weights[i % 2];
        columns.inside += 3 * tap.first + 8 <= 3 * from.width;
    }
    if (!IF_AVX512(find_windows(columns, 3 * from.width))) columns.windows = NULL;
    for (int y = 0; y < to.height; y++) {
        Tap tap = tap_at(y, scaling_down(from, to), false);
        int16_t *rows[2];
        for (int i = 0; i < 2; i++) {
            int source = clamp(tap.first + i, 0, from.height - 1), slot = source % 2;
            if (held[slot] != source) across(row_of(from, source), sums[slot], columns);
            held[slot] = source, rows[i] = sums[slot];
        }
        down(rows, tap, row_of(to, y), count);
    }
    return true;
}
