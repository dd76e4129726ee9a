// Bicubic resizing with a = -0.75 and repeated edges, in floats. OpenCV has three ways, which round
// differently: that of cv2.warpAffine, and for cv2.resize two of Intel's IPP. The steep one is for
// shrinking an axis by more than 1.5.
#include "kernel.h"

typedef enum { WARP, GENTLE, STEEP } Way;

typedef struct {
    int first;
    float weights[4];
    bool is_edge;  // IPP may take another way here
} Tap;

// An axis has four arguments: source pixels for each pixel of the result, and for IPP the border
// that was put before the source, the pixels then dropped from the result, and the bordered length.
INLINE Tap tap_at(int index, const double *axis, Way way) {
    if (way == WARP) {
        float place = index * (float)axis[0], whole = floorf(place), t = place - whole, u = 1 - t;
        float w0 = -0.75f * (t * (u * u)), w3 = -0.75f * (t * t * u);
        float w1 = fmaf(t * t, fmaf(1.25f, t, -2.25f), 1);
        return (Tap){.first = (int)whole - 1, {w0, w1, 1 - w0 - w1 - w3, w3}};
    }
    static const float POWERS[4][4] = {
        {0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
    double place = (index + axis[2] + 0.5) * axis[0] - 0.5, whole = floor(place);
    double slack = axis[0] + 1e-6;
    float t = (float)(place - whole);
    Tap tap = {.first = (int)(whole - axis[1]) - 1};
    tap.is_edge = way == STEEP ? place < 1 : place - slack < 1 || place + slack > axis[3] - 3;
    for (int i = 0; i < 4; i++) {
        const float *k = POWERS[i];
        double x = fabs((double)(t + 1) - i);
        if (way == STEEP)
            tap.weights[i] = fmaf(k[3], t * t * t, fmaf(k[2], t * t, fmaf(k[1], t, k[0])));
        else if (x < 1)
            tap.weights[i] = (1.25 * x - 2.25) * x * x + 1;
        else
            tap.weights[i] = ((3.75 - 0.75 * x) * x - 6) * x + 3;
    }
    return tap;
}

INLINE float in_order(float a, float b, float c, float d, const float w[4]) {
    return fmaf(d, w[3], fmaf(c, w[2], fmaf(b, w[1], a * w[0])));
}

enum { MARGIN = 4 };  // pixels repeated at each end of a row

INLINE void repeat_edges(uint8_t *padded, size_t pixel, int width) {
    for (int i = 0; i < MARGIN; i++) {
        memcpy(padded + pixel * i, padded + pixel * MARGIN, pixel);
        memcpy(padded + pixel * (MARGIN + width + i), padded + pixel * (MARGIN + width - 1), pixel);
    }
}

// Sixteen values of a row, whose first taps lie within 64 bytes.
typedef struct {
    int32_t places[16];  // from `start`
    float weights[4][16];
    _Alignas(64) int start;
} Window;

typedef struct {
    Window *windows;  // or NULL
    Tap *taps;
    int *offsets;               // in a padded row
    float (*weights)[4][2][4];  // by pair of pixels, tap, pixel and channel
    int width;
} Columns;

#define COLUMN_PARTS(columns)                                                  \
    PART(columns.taps, columns.width), PART(columns.offsets, columns.width),   \
        PART(columns.weights, columns.width / 2 + 1)

INLINE void set_column(Columns columns, int x, Tap tap, int source_width) {
    columns.taps[x] = tap;
    columns.offsets[x] = 3 * (MARGIN + clamp(tap.first, -MARGIN, source_width));
    for (int i = 0; i < 4; i++)
        for (int c = 0; c < 4; c++) columns.weights[x / 2][i][x % 2][c] = tap.weights[i];
}

#if HAVE_AVX2
WIDE static int bytes_across_wide(const uint8_t *padded, float *sums, Columns columns) {
    int x = 0;
    for (; x + 2 <= columns.width; x += 2) {
        __m256i bytes = load_halves(padded + columns.offsets[x], padded + columns.offsets[x + 1]);
        __m256 sum = _mm256_setzero_ps();
        for (int i = 0; i < 4; i++) {
            __m256i pixel = SHUFFLE(bytes, 3 * i, -1, -1, -1, 3 * i + 1, -1, -1, -1, 3 * i + 2, -1,
                                    -1, -1, -1, -1, -1, -1);
            __m256 weights = _mm256_loadu_ps(columns.weights[x / 2][i][0]);
            sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(pixel), weights, sum);
        }
        store_halves(sums + 3 * x, sums + 3 * x + 3, _mm256_castps_si256(sum));
    }
    return x;
}

WIDE static int floats_across_wide(const float *padded, float *sums, Columns columns) {
    int x = 0;
    for (; x + 2 <= columns.width; x += 2) {
        const float *left = padded + columns.offsets[x], *right = padded + columns.offsets[x + 1];
        __m256 v[4], w[4];
        for (int i = 0; i < 4; i++) {
            v[i] = _mm256_loadu2_m128(right + 3 * i, left + 3 * i);
            w[i] = _mm256_loadu_ps(columns.weights[x / 2][i][0]);
        }
        __m256 sum =
            _mm256_fmadd_ps(v[0], w[0], v[1] * w[1]) + _mm256_fmadd_ps(v[3], w[3], v[2] * w[2]);
        store_halves(sums + 3 * x, sums + 3 * x + 3, _mm256_castps_si256(sum));
    }
    return x;
}

WIDE static int bytes_down_wide(const uint8_t *rows[4], Tap tap, float *sums, int count) {
    const uint8_t *own[4] = {rows[0], rows[1], rows[2], rows[3]};  // which no store can change
    int at = 0;
    for (; at + 8 <= count; at += 8) {
        __m256 sum = _mm256_setzero_ps();
        for (int i = 0; i < 4; i++)
            sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(load_8(own[i] + at)),
                                  _mm256_set1_ps(tap.weights[i]), sum);
        _mm256_storeu_ps(sums + at, sum);
    }
    return at;
}

// False if the row shrinks too much.
static bool find_windows(Columns columns) {
    for (int x = 0, at = 0; x < columns.width; x++)
        for (int c = 0; c < 3; c++, at++) {
            Window *window = columns.windows + at / 16;
            if (at % 16 == 0) window->start = columns.offsets[x];
            if ((window->places[at % 16] = columns.offsets[x] + c - window->start) >= 64) return false;
            for (int i = 0; i < 4; i++) window->weights[i][at % 16] = columns.taps[x].weights[i];
        }
    return true;
}

AVX512 static bool bytes_across_avx512(const uint8_t *padded, float *sums, Columns columns) {
    const Window *w = columns.windows;
    for (int at = 0; at < 3 * columns.width; at += 16, w++) {
        __m512 sum = _mm512_setzero_ps();
        for (int i = 0; i < 4; i++) {
            __m512i bytes = _mm512_loadu_si512(padded + w->start + 3 * i);
            bytes = _mm512_maskz_permutexvar_epi8(EVERY_FOURTH, _mm512_load_si512(w->places), bytes);
            sum = _mm512_fmadd_ps(_mm512_cvtepi32_ps(bytes), _mm512_load_ps(w->weights[i]), sum);
        }
        _mm512_store_ps(sums + at, sum);
    }
    return true;
}
#endif

INLINE void bytes_across(const uint8_t *padded, float *sums, Columns columns) {
    if (columns.windows && IF_AVX512(bytes_across_avx512(padded, sums, columns))) return;
    for (int x = IF_WIDE(bytes_across_wide(padded, sums, columns)); x < columns.width; x++) {
        const uint8_t *v = padded + columns.offsets[x];
        for (int c = 0; c < 3; c++, v++)
            sums[3 * x + c] = in_order(v[0], v[3], v[6], v[9], columns.taps[x].weights);
    }
}

// One value of the steep way, which adds in another order where a tap lies beyond the border.
INLINE float steep_value(Image from, Tap down, Tap across, int channel, bool is_beyond) {
    const float *d = down.weights, swapped[4] = {d[1], d[0], d[2], d[3]}, *w = across.weights;
    float v[4];
    for (int i = 0; i < 4; i++) {
        int at = 3 * clamp(across.first + i, 0, from.width - 1) + channel;
        float p[4];
        for (int j = 0; j < 4; j++) p[j] = row_of(from, clamp(down.first + j, 0, from.height - 1))[at];
        v[i] = is_beyond ? in_order(p[1], p[0], p[2], p[3], swapped) : in_order(p[0], p[1], p[2], p[3], d);
    }
    return fmaf(v[0], w[0], v[1] * w[1]) +
           (is_beyond ? fmaf(v[2], w[2], v[3] * w[3]) : fmaf(v[3], w[3], v[2] * w[2]));
}

// Near the edges the gentle way gives way to the steep one, at no place that IPP documents.
// This says whether that could change the pixel.
INLINE bool is_in_doubt(Image from, int y, int x, const double *axes, const float sums[3]) {
    for (int c = 0; c < 3; c++) {
        if (fabsf(sums[c] - nearest(sums[c])) < 0.499f) continue;
        Tap down = tap_at(y, axes, STEEP), across = tap_at(x, axes + 4, STEEP);
        for (int is_beyond = 0; is_beyond < 2; is_beyond++)
            if (nearest(steep_value(from, down, across, c, is_beyond)) != nearest(sums[c])) return true;
    }
    return false;
}

INLINE bool across_then_down(Image from, Image to, const double *axes, Buffer *work, Way way) {
    Columns columns = {.width = to.width};
    uint8_t *padded;
    float *ring, *sums;
    int held[4] = {-1, -1, -1, -1}, count = 3 * to.width;
    size_t pitch = round_up(count + 1, 16);
    if (!SHARE(work, COLUMN_PARTS(columns), PART(padded, 3 * (from.width + 2 * MARGIN) + 64),
               PART(columns.windows, pitch / 16), PART(ring, 4 * pitch), PART(sums, count)))
        return false;
    for (int x = 0; x < to.width; x++) set_column(columns, x, tap_at(x, axes + 4, way), from.width);
    if (!IF_AVX512(find_windows(columns))) columns.windows = NULL;
    for (int y = 0; y < to.height; y++) {
        Tap tap = tap_at(y, axes, way);
        float *rows[4];
        for (int i = 0; i < 4; i++) {
            int source = clamp(tap.first + i, 0, from.height - 1), slot = source % 4;
            rows[i] = ring + slot * pitch;
            if (held[slot] == source) continue;
            held[slot] = source;
            memcpy(padded + 3 * MARGIN, row_of(from, source), 3 * from.width);
            repeat_edges(padded, 3, from.width);
            bytes_across(padded, rows[i], columns);
        }
        const float *a = rows[0], *b = rows[1], *c = rows[2], *d = rows[3], *w = tap.weights;
        for (int i = 0; i < count; i++)
            sums[i] = way == WARP ? in_order(a[i], b[i], c[i], d[i], w)
                                  : fmaf(a[i], w[0], b[i] * w[1]) + fmaf(c[i], w[2], d[i] * w[3]);
        round_row(sums, row_of(to, y), count);
        int left = 0;
        for (; left < to.width && (tap.is_edge || columns.taps[left].is_edge); left++)
            if (is_in_doubt(from, y, left, axes, sums + 3 * left)) return false;
        for (int x = to.width - 1; x > left && columns.taps[x].is_edge; x--)
            if (is_in_doubt(from, y, x, axes, sums + 3 * x)) return false;
    }
    return true;
}

// The arguments of each are the axis down, and then the axis across.
KERNEL(cubic_warp) { return across_then_down(from, to, arguments, work, WARP); }
KERNEL(cubic_gentle) { return across_then_down(from, to, arguments, work, GENTLE); }

INLINE void bytes_down(const uint8_t *rows[4], Tap tap, float *restrict sums, int count) {
    for (int i = IF_WIDE(bytes_down_wide(rows, tap, sums, count)); i < count; i++)
        sums[i] = in_order(rows[0][i], rows[1][i], rows[2][i], rows[3][i], tap.weights);
}

INLINE void floats_across(const float *padded, float *sums, Columns columns) {
    for (int x = IF_WIDE(floats_across_wide(padded, sums, columns)); x < columns.width; x++) {
        const float *v = padded + columns.offsets[x], *w = columns.taps[x].weights;
        for (int c = 0; c < 3; c++, v++)
            sums[3 * x + c] = fmaf(v[0], w[0], v[3] * w[1]) + fmaf(v[9], w[3], v[6] * w[2]);
    }
}

// Both axes must shrink, so that no tap lies beyond the far border.
KERNEL(cubic_steep) {
    Columns columns = {.width = to.width};
    float *padded, *sums;
    if (!SHARE(work, COLUMN_PARTS(columns), PART(padded, 3 * (from.width + 2 * MARGIN) + 1),
               PART(sums, 3 * to.width + 1)))
        return false;
    for (int x = 0; x < to.width; x++) set_column(columns, x, tap_at(x, arguments + 4, STEEP), from.width);
    for (int y = 0; y < to.height; y++) {
        Tap tap = tap_at(y, arguments, STEEP), *taps = columns.taps;
        const uint8_t *rows[4];
        for (int i = 0; i < 4; i++) rows[i] = row_of(from, clamp(tap.first + i, 0, from.height - 1));
        bytes_down(rows, tap, padded + 3 * MARGIN, 3 * from.width);
        repeat_edges((uint8_t *)padded, 3 * sizeof(float), from.width);
        floats_across(padded, sums, columns);
        for (int x = 0; x < to.width && (tap.is_edge || taps[x].is_edge); x++)
            for (int c = 0; c < 3; c++) sums[3 * x + c] = steep_value(from, tap, taps[x], c, true);
        round_row(sums, row_of(to, y), 3 * to.width);
    }
    return true;
}
