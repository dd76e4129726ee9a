// Kernels that weigh a pixel's neighbours, in floats.
#include <stdlib.h>

#include "kernel.h"

enum { RUN = 96 };  // values that are summed side by side, in registers

INLINE void widen(const uint8_t *bytes, float *restrict values, int count) {
    for (int i = 0; i < count; i++) values[i] = bytes[i];
}

// Mirrored about the first and last place.
INLINE int reflected(int at, int size) {
    int period = most(2 * size - 2, 1);
    at = abs(at) % period;
    return at < size ? at : period - at;
}

typedef struct {
    int reach;
    float *weights;  // from the centre outwards
} Taps;

#if HAVE_AVX2
WIDE static size_t across_wide(const float *centres, Taps taps, float *sums, size_t count) {
    for (size_t at = 0; at < count; at += RUN) {
        __m256 run[RUN / 8] = {0};
        for (int tap = -taps.reach; tap <= taps.reach; tap++) {
            const float *values = centres + at + 3 * tap;
            __m256 weight = _mm256_set1_ps(taps.weights[abs(tap)]);
            for (int i = 0; i < RUN / 8; i++)
                run[i] = _mm256_fmadd_ps(_mm256_loadu_ps(values + 8 * i), weight, run[i]);
        }
        for (int i = 0; i < RUN / 8; i++) _mm256_storeu_ps(sums + at + 8 * i, run[i]);
    }
    return count;
}

WIDE static size_t down_wide(float *const *centre, Taps taps, float *sums, size_t count) {
    for (size_t at = 0; at < count; at += RUN) {
        __m256 run[RUN / 8], weight = _mm256_set1_ps(taps.weights[0]);
        for (int i = 0; i < RUN / 8; i++) run[i] = _mm256_loadu_ps(*centre + at + 8 * i) * weight;
        for (int tap = 1; tap <= taps.reach; tap++) {
            const float *above = centre[-tap] + at, *below = centre[tap] + at;
            weight = _mm256_set1_ps(taps.weights[tap]);
            for (int i = 0; i < RUN / 8; i++) {
                __m256 both = _mm256_loadu_ps(above + 8 * i) + _mm256_loadu_ps(below + 8 * i);
                run[i] = _mm256_fmadd_ps(both, weight, run[i]);
            }
        }
        for (int i = 0; i < RUN / 8; i++) _mm256_storeu_ps(sums + at + 8 * i, run[i]);
    }
    return count;
}

AVX512 static bool across_avx512(const float *centres, Taps taps, float *sums, size_t count) {
    for (size_t at = 0; at < count; at += RUN) {
        __m512 run[RUN / 16] = {0};
        for (int tap = -taps.reach; tap <= taps.reach; tap++) {
            const float *values = centres + at + 3 * tap;
            __m512 weight = _mm512_set1_ps(taps.weights[abs(tap)]);
            for (int i = 0; i < RUN / 16; i++)
                run[i] = _mm512_fmadd_ps(_mm512_loadu_ps(values + 16 * i), weight, run[i]);
        }
        for (int i = 0; i < RUN / 16; i++) _mm512_storeu_ps(sums + at + 16 * i, run[i]);
    }
    return true;
}

AVX512 static bool down_avx512(float *const *centre, Taps taps, float *sums, size_t count) {
    for (size_t at = 0; at < count; at += RUN) {
        __m512 run[RUN / 16], weight = _mm512_set1_ps(taps.weights[0]);
        for (int i = 0; i < RUN / 16; i++) run[i] = _mm512_loadu_ps(*centre + at + 16 * i) * weight;
        for (int tap = 1; tap <= taps.reach; tap++) {
            const float *above = centre[-tap] + at, *below = centre[tap] + at;
            weight = _mm512_set1_ps(taps.weights[tap]);
            for (int i = 0; i < RUN / 16; i++) {
                __m512 both = _mm512_loadu_ps(above + 16 * i) + _mm512_loadu_ps(below + 16 * i);
                run[i] = _mm512_fmadd_ps(both, weight, run[i]);
            }
        }
        for (int i = 0; i < RUN / 16; i++) _mm512_storeu_ps(sums + at + 16 * i, run[i]);
    }
    return true;
}
#endif

INLINE void blur_across(const float *centres, Taps taps, float *restrict sums, size_t count) {
    if (IF_AVX512(across_avx512(centres, taps, sums, count))) return;
    if (IF_WIDE(across_wide(centres, taps, sums, count))) return;
    memset(sums, 0, count * sizeof *sums);
    for (int tap = -taps.reach; tap <= taps.reach; tap++)
        for (size_t at = 0; at < count; at++)
            sums[at] = fmaf((centres + 3 * tap)[at], taps.weights[abs(tap)], sums[at]);
}

INLINE void blur_down(float *const *centre, Taps taps, float *restrict sums, size_t count) {
    if (IF_AVX512(down_avx512(centre, taps, sums, count))) return;
    if (IF_WIDE(down_wide(centre, taps, sums, count))) return;
    for (size_t at = 0; at < count; at++) sums[at] = centre[0][at] * taps.weights[0];
    for (int tap = 1; tap <= taps.reach; tap++)
        for (size_t at = 0; at < count; at++)
            sums[at] = fmaf(centre[-tap][at] + centre[tap][at], taps.weights[tap], sums[at]);
}

// cv2.sepFilter2D. Arguments: whether the border is mirrored and not black, the reach across and
// down, and then the weights of each.
KERNEL(blur) {
    bool mirrored = arguments[0];
    Taps across = {.reach = (int)arguments[1]}, down = {.reach = (int)arguments[2]};
    int count = 3 * to.width, lines = 2 * down.reach + 1;
    size_t pitch = round_up(count, RUN);
    float *padded, *ring, *sums, **rows;
    if (!SHARE(work, PART(padded, pitch + 6 * across.reach), PART(ring, lines * pitch),
               PART(sums, pitch), PART(rows, lines), PART(across.weights, across.reach + 1),
               PART(down.weights, down.reach + 1)))
        return false;
    for (int i = 0; i <= across.reach; i++) across.weights[i] = (float)arguments[3 + i];
    for (int i = 0; i <= down.reach; i++) down.weights[i] = (float)arguments[4 + across.reach + i];
    float *centres = padded + 3 * across.reach;
    for (int i = 0; i < lines; i++) rows[i] = ring + i * pitch;
    for (int y = -down.reach; y < to.height + down.reach; y++) {
        float *newest = rows[0];
        memmove(rows, rows + 1, (lines - 1) * sizeof *rows);
        rows[lines - 1] = newest;
        if (mirrored || (0 <= y && y < to.height)) {
            widen(row_of(from, reflected(y, to.height)), centres, count);
            for (int i = 1; mirrored && i <= across.reach; i++)
                for (int side = 0, x = -i; side < 2; side++, x = to.width - 1 + i)
                    memcpy(centres + 3 * x, centres + 3 * reflected(x, to.width), 3 * sizeof(float));
            blur_across(centres, across, newest, pitch);
        } else {
            memset(newest, 0, pitch * sizeof(float));
        }
        if (y < down.reach) continue;
        blur_down(rows + down.reach, down, sums, pitch);
        round_row(sums, row_of(to, y - down.reach), count);
    }
    return true;
}

// cv2.filter2D over 3x3 pixels. The outermost pixels stay. Argument: the factor.
KERNEL(sharpness) {
    float around = (float)((1 - arguments[0]) / 13), centre = 5 * around + (float)arguments[0];
    int count = 3 * to.width;
    float *ring[3], *sums;
    if (!SHARE(work, PART(ring[0], count), PART(ring[1], count), PART(ring[2], count),
               PART(sums, count)))
        return false;
    for (int y = 0; y < to.height; y++) {
        memcpy(row_of(to, y), row_of(from, y), count);
        widen(row_of(from, y), ring[y % 3], count);
        if (y < 2 || to.width < 3) continue;
        const float *rows[3] = {ring[(y - 2) % 3], ring[(y - 1) % 3], ring[y % 3]};
        for (int at = 0; at < count - 6; at++) {
            float sum = 0;
            for (int i = 0; i < 9; i++)
                sum = fmaf(rows[i / 3][at + i % 3 * 3], i == 4 ? centre : around, sum);
            sums[at] = sum;
        }
        round_row(sums, row_of(to, y - 1) + 3, count - 6);
    }
    return true;
}
