// Label maps of one byte for each pixel. They are long runs of one value, which all of this uses.
#include <stdlib.h>

#include "kernel.h"

enum { WORD = sizeof(uint64_t) };
static const uint64_t EACH = 0x0101010101010101;

INLINE uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, WORD);
    return word;
}

typedef enum { NONE, SUB, UP, AVERAGE, PAETH } PngFilter;

INLINE int predicted(PngFilter filter, int left, int above, int corner) {
    if (filter != PAETH) return filter == SUB ? left : (left + above) / 2;
    int a = abs(above - corner), b = abs(left - corner), c = abs(left + above - 2 * corner);
    return a <= b && a <= c ? left : b <= c ? above : corner;
}

// Each value waits for the one to its left, except in a word that the filter predicted throughout.
INLINE void unfilter_row(PngFilter filter, const uint8_t *changes, const uint8_t *above,
                         uint8_t *out, int width) {
    for (int x = 0, left = 0, corner = 0; x < width;) {
        if (x + WORD <= width && !word_at(changes + x)) {
            uint64_t up = word_at(above + x), flat = left * EACH;
            bool copies = filter == PAETH && left == corner;
            if (copies || filter == SUB || up == (filter == PAETH ? corner * EACH : flat)) {
                memcpy(out + x, copies ? &up : &flat, WORD);
                x += WORD, corner = above[x - 1], left = copies ? corner : left;
                continue;
            }
        }
        for (int stop = least(x + WORD, width); x < stop; corner = above[x++])
            left = out[x] = changes[x] + predicted(filter, left, above[x], corner);
    }
}

// From a PNG's inflated rows, each of which starts with its filter. False if one is unknown.
EXPORT bool labels_unfilter(const uint8_t *rows, uint8_t *restrict out, int height, int width) {
    uint8_t *zeros = calloc(width, 1);
    const uint8_t *above = zeros;
    int y = 0;
    for (; zeros && y < height && *rows <= PAETH; y++, rows += width, above = out, out += width)
        switch (*rows++) {
        case NONE: memcpy(out, rows, width); break;
        case SUB: unfilter_row(SUB, rows, above, out, width); break;
        case AVERAGE: unfilter_row(AVERAGE, rows, above, out, width); break;
        case PAETH: unfilter_row(PAETH, rows, above, out, width); break;
        case UP:
            for (int x = 0; x < width; x++) out[x] = rows[x] + above[x];
        }
    free(zeros);
    return y == height;
}

// Rows and columns of a map, in any order and number. Each is inside it, or -1 for the fill.
typedef struct {
    const uint8_t *pixels;
    int64_t stride;
    const int64_t *rows, *columns;
    int64_t height, width, fill;
} Choice;

EXPORT void labels_choose(const Choice *choice, uint8_t *restrict out) {
    const Choice c = *choice;
    for (int64_t y = 0; y < c.height; y++, out += c.width) {
        if (c.rows[y] < 0) {
            memset(out, c.fill, c.width);
        } else if (y && c.rows[y] == c.rows[y - 1]) {
            memcpy(out, out - c.width, c.width);
        } else {
            const uint8_t *row = c.pixels + c.rows[y] * c.stride;
#pragma GCC unroll 8
            for (int64_t x = 0; x < c.width; x++)
                out[x] = LIKELY(c.columns[x] >= 0) ? row[c.columns[x]] : c.fill;
        }
    }
}

// Adds how often each value would occur in the choice, from a map of `width` columns.
EXPORT bool labels_count(const Choice *choice, int width, int64_t counts[256]) {
    const Choice c = *choice;
    int64_t *before = calloc(width + 1, sizeof *before);  // chosen columns before each
    if (!before) return false;
    int first = width, stop = 0;
    for (int64_t x = 0; x < c.width; x++)
        if (c.columns[x] >= 0) {
            before[c.columns[x] + 1]++;
            first = least(first, c.columns[x]), stop = most(stop, c.columns[x] + 1);
        }
    for (int x = 0; x < width; x++) before[x + 1] += before[x];
    counts[c.fill] += c.height * c.width;
    for (int64_t y = 0, times; y < c.height; y += times) {
        for (times = 1; y + times < c.height && c.rows[y + times] == c.rows[y];) times++;
        if (c.rows[y] < 0) continue;
        const uint8_t *row = c.pixels + c.rows[y] * c.stride;
        counts[c.fill] -= times * before[width];
        for (int start = first, x = first; start < stop; start = x) {
            while (x + WORD <= stop && word_at(row + x) == row[start] * EACH) x += WORD;
            while (x < stop && row[x] == row[start]) x++;
            counts[row[start]] += times * (before[x] - before[start]);
        }
    }
    free(before);
    return true;
}

// To int64, as losses want them. A batch of those is larger than the cache, and is stored past it.
#if HAVE_AVX2
WIDE static size_t widen_wide(const uint8_t *labels, int64_t *out, size_t count, int offset) {
    size_t at = 0;
    for (; at < count && (uintptr_t)(out + at) % 32; at++) out[at] = labels[at] + offset;
    for (; at + 4 <= count; at += 4)
        _mm256_stream_si256((void *)(out + at),
                            _mm256_cvtepu8_epi64(_mm_loadu_si32(labels + at)) + offset);
    _mm_sfence();
    return at;
}
#endif

EXPORT void labels_widen(const uint8_t *labels, int64_t *out, size_t count, int offset) {
    for (size_t at = IF_WIDE(widen_wide(labels, out, count, offset)); at < count; at++)
        out[at] = labels[at] + offset;
}
