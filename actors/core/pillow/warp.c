// Pillow's Image.transform with an affine matrix.
#include "../kernels/kernel.h"

enum { NEAREST = 0, BILINEAR = 2, BICUBIC = 3 };  // as in Image.Resampling
enum { BORDER = 2, RUN = 32, LARGEST_FIXED = 32768 };

// A pixel in each word, with the edge repeated around it, so that no tap needs a check.
typedef struct {
    uint32_t *words;
    int stride, height, width;
} Padded;

// A run of pixels of the result.
typedef struct {
    int offsets[RUN], inside[RUN];
    double across[RUN], down[RUN];  // the fractions
    uint32_t words[RUN];
} Run;

#if HAVE_AVX2
WIDE static int spread_wide(const uint8_t *row, uint32_t *words, int width) {
    int x = 0;
    for (; x + 10 <= width; x += 8)  // a load reaches two pixels further
        store_32(words + x, SHUFFLE(load_halves(row + 3 * x, row + 3 * x + 12), 0, 1, 2, -1, 3, 4,
                                    5, -1, 6, 7, 8, -1, 9, 10, 11, -1));
    return x;
}

WIDE static int narrow_wide(const uint32_t *words, uint8_t *out, int count) {
    int x = 0;
    for (; x + 8 <= count; x += 8)
        store_24(out + 3 * x,
                 SHUFFLE(load_32(words + x), 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    return x;
}
#endif

INLINE Padded pad(Image from, Buffer *work) {
    Padded padded = {NULL, from.width + 2 * BORDER, from.height, from.width};
    size_t size = (size_t)padded.stride * (from.height + 2 * BORDER);
    if (size > INT32_MAX / 4 || !(padded.words = buffer_reserve(work, 4 * size))) return padded;
    padded.words += BORDER * padded.stride + BORDER;
    for (int y = -BORDER; y < from.height + BORDER; y++) {
        const uint8_t *row = row_of(from, clamp(y, 0, from.height - 1));
        uint32_t *words = padded.words + y * padded.stride;
        for (int x = IF_WIDE(spread_wide(row, words, from.width)); x < from.width; x++)
            words[x] = row[3 * x] | row[3 * x + 1] << 8 | row[3 * x + 2] << 16;
        for (int i = 1; i <= BORDER; i++)
            words[-i] = words[0], words[from.width - 1 + i] = words[from.width - 1];
    }
    return padded;
}

INLINE double between(const double v[4], double at, int taps) {
    if (taps == 1) return v[0];
    if (taps == 2) return v[0] + (v[1] - v[0]) * at;
    double square = 2 * (v[0] - v[1]) + v[2] - v[3], cube = -v[0] + v[1] - v[2] + v[3];
    return v[1] + at * (-v[0] + v[2] + at * (square + at * cube));
}

// The same, with the sums that are exact anyway in integers.
INLINE double between_levels(const int v[4], double at, int taps) {
    if (taps == 1) return v[0];
    if (taps == 2) return v[0] + (v[1] - v[0]) * at;
    int square = 2 * (v[0] - v[1]) + v[2] - v[3], cube = -v[0] + v[1] - v[2] + v[3];
    return v[1] + at * (-v[0] + v[2] + at * (square + at * cube));
}

INLINE void interpolate(Padded from, Run *run, int wide, int tall) {
    double lines[3][4][RUN];
    for (int y = 0; y < tall; y++) {
        const uint32_t *start = from.words + (y - (tall == 4)) * from.stride - (wide == 4);
        uint32_t taps[RUN][4];
        for (int i = 0; i < RUN; i++) memcpy(taps[i], start + run->offsets[i], 4 * wide);
        for (int i = 0; i < RUN; i++)
            for (int c = 0; c < 3; c++) {
                int levels[4];
                for (int x = 0; x < wide; x++) levels[x] = taps[i][x] >> 8 * c & 255;
                lines[c][y][i] = between_levels(levels, run->across[i], wide);
            }
    }
    for (int i = 0; i < RUN; i++) {
        uint32_t word = 0;
        for (int c = 0; c < 3; c++) {
            double values[4];
            for (int y = 0; y < tall; y++) values[y] = lines[c][y][i];
            word |= clamp((int)between(values, run->down[i], tall), 0, 255) << 8 * c;
        }
        run->words[i] = word;
    }
}

// An axis on which no pixel of the run has a fraction needs one tap, as in a shear or a shift.
INLINE void sample(Padded from, Run *run, const double m[6], int x, int y, int taps) {
    int moves_across = 0, moves_down = 0;
    for (int i = 0; i < RUN; i++) {
        double across = m[0] * (x + i + 0.5) + m[1] * (y + 0.5) + m[2];
        double down = m[3] * (x + i + 0.5) + m[4] * (y + 0.5) + m[5];
        bool inside = (across >= 0) & (across < from.width) & (down >= 0) & (down < from.height);
        across = inside ? across - 0.5 : 0, down = inside ? down - 0.5 : 0;
        double column = floor(across), row = floor(down);
        run->inside[i] = inside, run->offsets[i] = (int)row * from.stride + (int)column;
        run->across[i] = across - column, run->down[i] = down - row;
        moves_across |= across != column, moves_down |= down != row;
    }
    if (!moves_down) return interpolate(from, run, taps, 1);
    if (!moves_across) return interpolate(from, run, 1, taps);
    interpolate(from, run, taps, taps);
}

INLINE uint32_t fixed(double value) { return (uint32_t)(int64_t)floor(value * 65536 + 0.5); }

// With 16 bits after the point.
INLINE void take_nearest(Padded from, Run *run, const double m[6], int x, int y) {
    uint32_t left = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + y * fixed(m[1]), right = fixed(m[0]);
    uint32_t top = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + y * fixed(m[4]), down = fixed(m[3]);
    for (int i = 0; i < RUN; i++) {
        int column = (int32_t)(left + (x + i) * right) >> 16,
            row = (int32_t)(top + (x + i) * down) >> 16;
        run->inside[i] = (column >= 0) & (column < from.width) & (row >= 0) & (row < from.height);
        run->offsets[i] = run->inside[i] ? row * from.stride + column : 0;
    }
    for (int i = 0; i < RUN; i++) run->words[i] = from.words[run->offsets[i]];
}

// Pillow has other ways to find the nearest pixel, which give what this one does for whole shifts.
INLINE bool is_fixed(const double m[6], Image to) {
    if (!m[1] && !m[3] && !(m[0] == 1 && m[4] == 1 && m[2] == floor(m[2]) && m[5] == floor(m[5])))
        return false;
    for (const double *row = m; row < m + 6; row += 3)
        if (!(fabs(row[0]) * to.width + fabs(row[1]) * to.height + fabs(row[2]) <
              LARGEST_FIXED / 2))
            return false;
    return true;
}

// Arguments: the 2x3 matrix, the filter, and the colour beyond the edges as a word.
KERNEL(pillow_affine) {
    int filter = (int)arguments[6];
    uint32_t fill = (uint32_t)arguments[7];
    if (filter == NEAREST && !is_fixed(arguments, to)) return false;
    Padded padded = pad(from, work);
    if (!padded.words) return false;
    for (int y = 0; y < to.height; y++)
        for (int x = 0; x < to.width; x += RUN) {
            Run run;
            if (filter == NEAREST) take_nearest(padded, &run, arguments, x, y);
            if (filter == BILINEAR) sample(padded, &run, arguments, x, y, 2);
            if (filter == BICUBIC) sample(padded, &run, arguments, x, y, 4);
            for (int i = 0; i < RUN; i++) run.words[i] = run.inside[i] ? run.words[i] : fill;
            uint8_t *out = row_of(to, y) + 3 * x;
            int count = least(RUN, to.width - x);
            for (int i = IF_WIDE(narrow_wide(run.words, out, count)); i < count; i++)
                for (int c = 0; c < 3; c++) out[3 * i + c] = run.words[i] >> 8 * c;
        }
    return true;
}
