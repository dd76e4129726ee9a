// Kernels that weigh a pixel's neighbours.
#include "kernel.h"

// A blur works in 16 bits: values have 6 bits after the point, and weights 15.
enum { POINT = 6, WHITE = 255 << POINT };
enum { RUN = 96 };  // values that are summed side by side, in registers

typedef struct {
    int reach;
    int16_t *weights;  // from the centre outwards. The centre is taken twice, at half its weight
} Taps;

// The weights add up to 1 exactly, since each is what the rounded sum so far gains by it.
INLINE void round_weights(Taps taps, const double *exact) {
    double sum = 0;
    for (int tap = taps.reach, done = 0; tap >= 0; done += taps.weights[tap--]) {
        sum = tap ? sum + exact[tap] : 0.5;
        taps.weights[tap] = (int)(sum * (1 << 15) + 0.5) - done;
    }
}

// `rows` points into the middle of the 2 * reach + 1 rows that are weighed.
#define WEIGH(Vector, V)                                                                    \
    enum { WIDTH = sizeof(Vector) / sizeof(int16_t), VECTORS = RUN / WIDTH };               \
    for (size_t at = 0; at < count; at += RUN) {                                            \
        Vector run[VECTORS] = {0};                                                          \
        for (int tap = 0; tap <= taps.reach; tap++)                                         \
            for (int i = 0; i < VECTORS; i++) {                                             \
                Vector a, b, weight = V##set1_epi16(taps.weights[tap]);                     \
                memcpy(&a, rows[-tap] + at + i * WIDTH, sizeof a);                          \
                memcpy(&b, rows[tap] + at + i * WIDTH, sizeof b);                           \
                run[i] = V##add_epi16(run[i], V##mulhrs_epi16(V##add_epi16(a, b), weight)); \
            }                                                                               \
        for (int i = 0; i < VECTORS; i++)                                                   \
            ((Vector *)(sums + at))[i] = V##min_epi16(run[i], V##set1_epi16(WHITE));        \
    }                                                                                       \
    return true

#if HAVE_AVX2
WIDE static bool weigh_wide(int16_t *const *rows, Taps taps, int16_t *sums, size_t count) {
    WEIGH(__m256i, _mm256_);
}

AVX512 static bool weigh_avx512(int16_t *const *rows, Taps taps, int16_t *sums, size_t count) {
    WEIGH(__m512i, _mm512_);
}
#endif

static void weigh(int16_t *const *rows, Taps taps, int16_t *restrict sums, size_t count) {
    if (IF_AVX512(weigh_avx512(rows, taps, sums, count))) return;
    if (IF_WIDE(weigh_wide(rows, taps, sums, count))) return;
    memset(sums, 0, count * sizeof *sums);
    for (int tap = 0; tap <= taps.reach; tap++)
        for (size_t at = 0; at < count; at++) {
            int16_t both = rows[-tap][at] + rows[tap][at];
            sums[at] += ((both * taps.weights[tap] >> 14) + 1) >> 1;
        }
    for (size_t at = 0; at < count; at++) sums[at] = least(sums[at], WHITE);
}

// Arguments: whether the border is mirrored and not black, the reach across and down, and then the
// weights of each from the centre outwards.
KERNEL(blur) {
    bool mirrored = arguments[0];
    Taps across = {.reach = (int)arguments[1]}, down = {.reach = (int)arguments[2]};
    int count = 3 * to.width, lines = 2 * down.reach + 1;
    size_t pitch = round_up(count, RUN);
    int16_t *padded, *ring, **rows, **shifted, *sums;
    if (!SHARE(work, PART(padded, pitch + 6 * across.reach), PART(ring, lines * pitch),
               PART(sums, pitch), PART(rows, lines), PART(shifted, 2 * across.reach + 1),
               PART(across.weights, across.reach + 1), PART(down.weights, down.reach + 1)))
        return false;
    round_weights(across, arguments + 3);
    round_weights(down, arguments + 4 + across.reach);
    int16_t *centres = padded + 3 * across.reach;
    for (int i = 0; i <= 2 * across.reach; i++) shifted[i] = padded + 3 * i;
    for (int i = 0; i < lines; i++) rows[i] = ring + i * pitch;
    for (int y = -down.reach; y < to.height + down.reach; y++) {
        int16_t *newest = rows[0];
        memmove(rows, rows + 1, (lines - 1) * sizeof *rows);
        rows[lines - 1] = newest;
        if (mirrored || (0 <= y && y < to.height)) {
            const uint8_t *restrict row = row_of(from, reflected(y, to.height));
            for (int i = 0; i < count; i++) centres[i] = row[i] << POINT;
            for (int i = 1; mirrored && i <= across.reach; i++)
                for (int side = 0, x = -i; side < 2; side++, x = to.width - 1 + i)
                    memmove(centres + 3 * x, centres + 3 * reflected(x, to.width),
                            3 * sizeof *centres);
            weigh(shifted + across.reach, across, newest, pitch);
        } else {
            memset(newest, 0, pitch * sizeof *newest);
        }
        if (y < down.reach) continue;
        weigh(rows + down.reach, down, sums, pitch);
        uint8_t *restrict out = row_of(to, y - down.reach);
        for (int i = 0; i < count; i++) out[i] = (uint16_t)(sums[i] + (1 << (POINT - 1))) >> POINT;
    }
    return true;
}

// Away from the mean of 3x3 pixels, which counts the centre five times. The outermost pixels stay.
// Argument: the factor.
KERNEL(sharpness) {
    float weight = (float)((arguments[0] - 1) / 13);
    int count = 3 * to.width;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        memcpy(out, row, count);
        if (y == 0 || y == to.height - 1) continue;
        const uint8_t *above = row - from.stride, *below = row + from.stride;
        for (int at = 3; at < count - 3; at++) {
            int16_t around = above[at - 3] + above[at] + above[at + 3] + row[at - 3] + row[at + 3] +
                             below[at - 3] + below[at] + below[at + 3];
            out[at] = nearest_byte(row[at] + (int16_t)(8 * row[at] - around) * weight);
        }
    }
    return true;
}
