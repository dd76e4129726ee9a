// Pillow's Image.resize: a filter as wide as the shrink, weights of 22 bits, and bytes between the
// two passes.
#include "kernel.h"

enum { BITS = 22, HALF = 1 << (BITS - 1) };

typedef struct {
    int before, after, reach;  // of the filter: 1 is bilinear and 2 bicubic
    int taps;                  // the most that a pixel has, as a multiple of four
    int *first, *count, *weights;
} Axis;

INLINE double filter(double x, int reach) {
    x = fabs(x);
    if (reach == 1) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

INLINE Axis axis_of(int before, int after, int reach) {
    int taps = (int)(2 * reach * fmax((double)before / after, 1)) + 2;
    return (Axis){before, after, reach, .taps = round_up(least(taps, before), 4)};
}

// Returns the most taps that a pixel really has.
INLINE int weigh(Axis axis, double *exact) {
    double scale = (double)axis.before / axis.after, stretch = fmax(scale, 1);
    double support = axis.reach * stretch, squeeze = 1 / stretch;
    int widest = 0;
    for (int at = 0; at < axis.after; at++) {
        double centre = (at + 0.5) * scale, total = 0;
        int first = most((int)(centre - support + 0.5), 0);
        int count = least((int)(centre + support + 0.5), axis.before) - first;
        for (int i = 0; i < count; i++)
            total += exact[i] = filter((first + i - centre + 0.5) * squeeze, axis.reach);
        for (int i = 0; i < count; i++) {
            double weight = exact[i] / total * (1 << BITS);
            axis.weights[(size_t)at * axis.taps + i] = (int)(weight + copysign(0.5, weight));
        }
        axis.first[at] = first, axis.count[at] = count, widest = most(widest, count);
    }
    return widest;
}

// Four taps of two pixels, cut up for 16-bit multiplications.
typedef int16_t Group[2][2][2][8];  // by pair of taps, high or low bits, and pixel

typedef struct {
    Axis axis;
    Group *groups;
    int groups_each;
    uint8_t *padded;
} Columns;

INLINE void arrange(Columns columns) {
    for (int x = 0; x < columns.axis.after; x++)
        for (int i = 0; i < columns.axis.count[x]; i++) {
            int weight = columns.axis.weights[(size_t)x * columns.axis.taps + i];
            Group *group = columns.groups + (size_t)(x / 2) * columns.groups_each + i / 4;
            for (int c = 0; c < 3; c++) {
                (*group)[i / 2 % 2][0][x % 2][2 * c + i % 2] = weight >> 8;
                (*group)[i / 2 % 2][1][x % 2][2 * c + i % 2] = weight & 255;
            }
        }
}

#if HAVE_AVX2
WIDE INLINE __m256i two_pixels(Columns columns, int x, int groups) {
    const uint8_t *left = columns.padded + 3 * columns.axis.first[x];
    const uint8_t *right = columns.padded + 3 * columns.axis.first[x + 1];
    Group *group = columns.groups + (size_t)(x / 2) * groups;
    __m256i sums[2] = {_mm256_setzero_si256(), _mm256_set1_epi32(HALF)};
    for (int g = 0; g < groups; g++) {
        __m256i bytes = load_halves(left + 12 * g, right + 12 * g);
        for (int i = 0; i < 2; i++) {
            __m256i pairs = SHUFFLE(bytes, 6 * i, -1, 6 * i + 3, -1, 6 * i + 1, -1, 6 * i + 4, -1,
                                    6 * i + 2, -1, 6 * i + 5, -1, -1, -1, -1, -1);
            for (int part = 0; part < 2; part++)
                sums[part] = _mm256_add_epi32(
                    sums[part], _mm256_madd_epi16(pairs, load_32(group[g][i][part])));
        }
    }
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums[0], 8), sums[1]), BITS);
}

WIDE INLINE int across_in_groups(uint8_t *out, Columns columns, int groups) {
    int x = 0;
    for (; x + 8 <= columns.axis.after; x += 8) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) sums[i] = two_pixels(columns, x + 2 * i, groups);
        __m256i bytes = SHUFFLE(pack_32(sums), 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
        store_24(out + 3 * x, bytes);
    }
    return x;
}

WIDE static int across_wide(const uint8_t *row, uint8_t *out, Columns columns) {
    memcpy(columns.padded, row, 3 * columns.axis.before);
    if (columns.groups_each == 1) return across_in_groups(out, columns, 1);  // unrolled
    if (columns.groups_each == 2) return across_in_groups(out, columns, 2);
    return across_in_groups(out, columns, columns.groups_each);
}

WIDE static int down_wide(const uint8_t **rows, const int *weights, int taps, uint8_t *out,
                          int count) {
    int at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) sums[i] = _mm256_set1_epi32(HALF);
        for (int tap = 0; tap < taps; tap++)
            for (int i = 0; i < 4; i++)
                sums[i] = _mm256_add_epi32(sums[i],
                                           _mm256_mullo_epi32(load_8(rows[tap] + at + 8 * i),
                                                              _mm256_set1_epi32(weights[tap])));
        for (int i = 0; i < 4; i++) sums[i] = _mm256_srai_epi32(sums[i], BITS);
        store_32(out + at, pack_32(sums));
    }
    return at;
}
#endif

INLINE void across(const uint8_t *row, uint8_t *out, Columns columns) {
    Axis axis = columns.axis;
    for (int x = IF_WIDE(across_wide(row, out, columns)); x < axis.after; x++) {
        const int *weights = axis.weights + (size_t)x * axis.taps;
        int sums[3] = {HALF, HALF, HALF};
        for (int i = 0; i < axis.count[x]; i++)
            for (int c = 0; c < 3; c++) sums[c] += row[3 * (axis.first[x] + i) + c] * weights[i];
        for (int c = 0; c < 3; c++) out[3 * x + c] = clamp(sums[c] >> BITS, 0, 255);
    }
}

INLINE void down(const uint8_t **rows, const int *weights, int taps, uint8_t *out, int count) {
    for (int at = IF_WIDE(down_wide(rows, weights, taps, out, count)); at < count; at += 64) {
        int sums[64] = {0}, run = least(64, count - at);
        for (int tap = 0; tap < taps; tap++)
            for (int i = 0; i < run; i++) sums[i] += rows[tap][at + i] * weights[tap];
        for (int i = 0; i < run; i++) out[at + i] = clamp((sums[i] + HALF) >> BITS, 0, 255);
    }
}

// Arguments: the filter's reach, and whether the pass down comes first.
KERNEL(resize_antialiased) {
    bool down_first = arguments[1];
    Axis lines = axis_of(from.height, to.height, (int)arguments[0]);
    Columns columns = {.axis = axis_of(from.width, to.width, (int)arguments[0])};
    Axis *axis = &columns.axis;
    size_t pitch = 3 * (size_t)(down_first ? from.width : to.width);
    const uint8_t **rows;
    uint8_t *ring;  // the rows between the passes
    double *exact;
    if (!SHARE(work, PART(lines.first, to.height), PART(lines.count, to.height),
               PART(lines.weights, (size_t)to.height * lines.taps), PART(axis->first, to.width),
               PART(axis->count, to.width), PART(axis->weights, (size_t)to.width * axis->taps),
               PART(columns.groups, (size_t)(to.width / 2 + 1) * (axis->taps / 4)),
               PART(columns.padded, 3 * (from.width + axis->taps) + 4), PART(rows, lines.taps),
               PART(ring, pitch * (down_first ? 1 : lines.taps)),
               PART(exact, most(lines.taps, axis->taps))))
        return false;
    weigh(lines, exact);
    columns.groups_each = (weigh(*axis, exact) + 3) / 4;
    arrange(columns);
    for (int y = 0, ready = 0; y < to.height; y++) {
        const int *weights = lines.weights + (size_t)y * lines.taps;
        for (int i = 0; i < lines.count[y]; i++) {
            int source = lines.first[y] + i;
            uint8_t *slot = down_first ? row_of(from, source) : ring + source % lines.taps * pitch;
            if (!down_first && source >= ready) across(row_of(from, source), slot, columns);
            rows[i] = slot, ready = most(ready, source + 1);
        }
        down(rows, weights, lines.count[y], down_first ? ring : row_of(to, y), pitch);
        if (down_first) across(ring, row_of(to, y), columns);
    }
    return true;
}
