// Pillow's Image.resize: a filter as wide as the shrink, weights of 22 bits, and bytes between the
// two passes.
#include "resize_antialiased.h"

INLINE double sinc(double x) { return x ? sin(x * M_PI) / (x * M_PI) : 1; }

INLINE double filter(double x, int reach) {
    if (reach == 3) return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    x = fabs(x);
    if (reach == 1) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// `place` holds before, after, origin and start.
INLINE Axis axis_of(const double place[4], int given, int wanted, int reach) {
    int taps = least((int)(2 * reach * fmax(place[0] / place[1], 1)) + 2, (int)place[0]);
    return (Axis){(int)place[0], (int)place[1], (int)place[2], given,
                  (int)place[3], wanted,        reach,         .taps = round_up(taps, 4)};
}

enum { RUN = 16 };  // pixels that are weighed side by side

// Returns the most taps that a pixel really has, or 0 if one lies outside of the given part.
INLINE int weigh_with(Axis axis, double (*exact)[RUN], int reach) {
    double scale = (double)axis.before / axis.after, stretch = fmax(scale, 1);
    double support = reach * stretch, squeeze = 1 / stretch;
    int widest = 0;
    for (int at = 0; at < axis.wanted; at += RUN) {
        double centre[RUN], total[RUN] = {0};
        int first[RUN], count[RUN], weights[RUN], run = least(RUN, axis.wanted - at), taps = 0;
        for (int i = 0; i < RUN; i++) {
            centre[i] = (axis.start + at + least(i, run - 1) + 0.5) * scale;
            first[i] = most((int)(centre[i] - support + 0.5), 0);
            count[i] = least((int)(centre[i] + support + 0.5), axis.before) - first[i];
            taps = most(taps, count[i]);
        }
        for (int tap = 0; tap < taps; tap++)
            for (int i = 0; i < RUN; i++) {
                double weight = filter((first[i] + tap - centre[i] + 0.5) * squeeze, reach);
                total[i] += exact[tap][i] = tap < count[i] ? weight : 0;
            }
        for (int tap = 0; tap < taps; tap++) {
            for (int i = 0; i < RUN; i++) {
                double weight = exact[tap][i] / total[i] * (1 << BITS);
                weights[i] = (int)(weight + copysign(0.5, weight));
            }
            for (int i = 0; i < run; i++)
                axis.weights[(size_t)(at + i) * axis.taps + tap] = weights[i];
        }
        for (int i = 0; i < run; i++)
            axis.first[at + i] = first[i] - axis.origin, axis.count[at + i] = count[i];
        widest = most(widest, taps);
    }
    int end = axis.first[axis.wanted - 1] + axis.count[axis.wanted - 1];
    return axis.first[0] >= 0 && end <= axis.given ? widest : 0;
}

// With the filter known, the loops are vectorised.
INLINE int weigh(Axis axis, double (*exact)[RUN]) {
    if (axis.reach == 1) return weigh_with(axis, exact, 1);
    return axis.reach == 2 ? weigh_with(axis, exact, 2) : weigh_with(axis, exact, 3);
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
    for (int x = 0; x < columns.axis.wanted; x++)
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
                sums[part] = _mm256_add_epi32(sums[part],
                                              _mm256_madd_epi16(pairs, load_32(group[g][i][part])));
        }
    }
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums[0], 8), sums[1]), BITS);
}

WIDE INLINE int across_in_groups(uint8_t *out, Columns columns, int groups) {
    int x = 0;
    for (; x + 8 <= columns.axis.wanted; x += 8) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) sums[i] = two_pixels(columns, x + 2 * i, groups);
        __m256i bytes =
            SHUFFLE(pack_32(sums), 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
        store_24(out + 3 * x, bytes);
    }
    return x;
}

WIDE static int across_wide(const uint8_t *row, uint8_t *out, Columns columns) {
    memcpy(columns.padded, row, 3 * columns.axis.given);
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
                sums[i] =
                    _mm256_add_epi32(sums[i], _mm256_mullo_epi32(load_8(rows[tap] + at + 8 * i),
                                                                 _mm256_set1_epi32(weights[tap])));
        for (int i = 0; i < 4; i++) sums[i] = _mm256_srai_epi32(sums[i], BITS);
        store_32(out + at, pack_32(sums));
    }
    return at;
}
#endif

INLINE void across(const uint8_t *row, uint8_t *out, Columns columns) {
    Axis axis = columns.axis;
    for (int x = IF_WIDE(across_wide(row, out, columns)); x < axis.wanted; x++) {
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

INLINE bool resize(Image from, Image to, const double arguments[10], Buffer *work) {
    bool down_first = arguments[1];
    Axis lines = axis_of(arguments + 2, from.height, to.height, (int)arguments[0]);
    Columns columns = {.axis = axis_of(arguments + 6, from.width, to.width, (int)arguments[0])};
    Axis *axis = &columns.axis;
    size_t pitch = 3 * (size_t)(down_first ? from.width : to.width);
    const uint8_t **rows;
    uint8_t *ring;  // the rows between the passes
    double (*exact)[RUN];
    if (!SHARE(work, PART(lines.first, to.height), PART(lines.count, to.height),
               PART(lines.weights, (size_t)to.height * lines.taps), PART(axis->first, to.width),
               PART(axis->count, to.width), PART(axis->weights, (size_t)to.width * axis->taps),
               PART(columns.groups, (size_t)(to.width / 2 + 1) * (axis->taps / 4)),
               PART(columns.padded, 3 * (from.width + axis->taps) + 4), PART(rows, lines.taps),
               PART(ring, pitch * (down_first ? 1 : lines.taps)),
               PART(exact, most(lines.taps, axis->taps))))
        return false;
    int taps_across = weigh(*axis, exact);
    if (!taps_across || !weigh(lines, exact)) return false;
    if (IF_AVX512(resize_by_dot_products(from, to, lines, *axis, taps_across, down_first)))
        return true;
    columns.groups_each = (taps_across + 3) / 4;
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

// Arguments: the filter's reach, and whether the pass down comes first.
KERNEL(resize_antialiased) {
    Scaling y = scaling_down(from, to), x = scaling_across(from, to);
    double all[] = {arguments[0], arguments[1],  // and as below
                    y.before,     y.after,      y.given_from, y.wanted_from,
                    x.before,     x.after,      x.given_from, x.wanted_from};
    return resize(from, to, all, work);
}

// A part of the result, from a part of the input. Further arguments, for the rows and then for the
// columns: the sides of the whole input and result, and where the two parts start.
KERNEL(resize_antialiased_part) { return resize(from, to, arguments, work); }
