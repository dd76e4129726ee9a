// The two passes of Pillow's resize with AVX-512's dot products, which take four taps at once.
// They multiply bytes, so each weight is cut into three signed digits of base 256.
#include <stdlib.h>

#include "resize_antialiased.h"

#if HAVE_AVX2
#define VNNI __attribute__((target(AVX512_FEATURES ",avx512vnni")))

enum { ROWS = 4, LARGEST_WEIGHT = 127 << 16 };

typedef int32_t Digits[3];  // of four taps, the lowest first

// Sixteen bytes of a row of the result.
typedef struct {
    __m512i places;  // of the first four taps of each, from `offset` on
    int offset;
} Stretch;

typedef struct {
    Stretch *stretches;
    __m512i (*digits)[3];  // by stretch and group of four taps
    int count, groups, bytes_in;
    int span;  // the bytes from which a group picks
} Across;

// False if a weight has more than three digits.
VNNI static bool cut_weights(Axis axis, Digits *digits) {
    __m512i order = EACH_BYTE(i / 12 * 16 + i % 4 * 4 + i / 4 % 3),
            bias = _mm512_set1_epi32(0x808080);
    ptrdiff_t count = (ptrdiff_t)axis.wanted * axis.taps;
    for (ptrdiff_t at = 0; at < count; at += 16) {
        __m512i weights = _mm512_maskz_loadu_epi8(first_bytes(4 * (count - at)), axis.weights + at);
        if (_mm512_cmpgt_epi32_mask(_mm512_abs_epi32(weights), _mm512_set1_epi32(LARGEST_WEIGHT)))
            return false;
        weights = _mm512_permutexvar_epi8(order, _mm512_add_epi32(weights, bias) ^ bias);
        _mm512_mask_storeu_epi8(digits + at / 4, first_bytes(least(48, 3 * (count - at))), weights);
    }
    return true;
}

// Returns the span.
VNNI static int arrange(Across across, Axis axis, Digits *digits) {
    int span = 0;
    for (int s = 0; s < across.count; s++) {
        int start = 16 * s / 3, pixels[16], places[16];
        for (int i = 0; i < 16; i++) pixels[i] = least((16 * s + i) / 3, axis.wanted - 1);
        for (int i = 0; i < 16; i++) {
            int place = 3 * (axis.first[pixels[i]] - axis.first[start]) + (16 * s + i) % 3;
            places[i] = (place & 127) * 0x01010101u + 0x09060300, span = most(span, place + 10);
        }
        across.stretches[s] = (Stretch){_mm512_loadu_si512(places), 3 * axis.first[start]};
        __m512i at =
            _mm512_mullo_epi32(_mm512_loadu_si512(pixels), _mm512_set1_epi32(axis.taps / 4 * 3));
        for (int g = 0; g < across.groups; g++)
            for (int d = 0; d < 3; d++)
                across.digits[(size_t)s * across.groups + g][d] =
                    _mm512_i32gather_epi32(at, &digits[g][d], 4);
    }
    return span;
}

VNNI INLINE void start_sums(__m512i sums[4][3]) {
    for (int i = 0; i < 4; i++)
        sums[i][0] = _mm512_set1_epi32(HALF), sums[i][1] = sums[i][2] = _mm512_setzero_si512();
}

// Each quarter of the result holds four bytes of each of the four sums.
VNNI INLINE __m512i finish_sums(__m512i sums[4][3]) {
    __m512i v[4];
    for (int i = 0; i < 4; i++) {
        v[i] = _mm512_add_epi32(sums[i][0], _mm512_slli_epi32(sums[i][1], 8));
        v[i] = _mm512_srai_epi32(_mm512_add_epi32(v[i], _mm512_slli_epi32(sums[i][2], 16)), BITS);
    }
    return _mm512_packus_epi16(_mm512_packs_epi32(v[0], v[1]), _mm512_packs_epi32(v[2], v[3]));
}

// Writes whole stretches, so up to 15 bytes beyond each row.
VNNI INLINE void across_with(Across across, const uint8_t *in[ROWS], uint8_t *out[ROWS], int groups,
                             bool is_long) {
    __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (int s = 0; s < across.count; s++) {
        __m512i sums[ROWS][3], places = across.stretches[s].places;
        start_sums(sums);
        for (int g = 0, at = across.stretches[s].offset; g < groups; g++, at += 12) {
            __mmask64 near = first_bytes(across.bytes_in - at),
                      far = first_bytes(across.bytes_in - at - 64);
            for (int y = 0; y < ROWS; y++) {
                __m512i taps = _mm512_maskz_loadu_epi8(near, in[y] + at);
                taps = is_long ? _mm512_permutex2var_epi8(
                                     taps, places, _mm512_maskz_loadu_epi8(far, in[y] + at + 64))
                               : _mm512_permutexvar_epi8(places, taps);
                for (int d = 0; d < 3; d++)
                    sums[y][d] = _mm512_dpbusd_epi32(sums[y][d], taps,
                                                     across.digits[(size_t)s * groups + g][d]);
            }
        }
        __m512i bytes = _mm512_permutexvar_epi32(order, finish_sums(sums));
        _mm_storeu_si128((void *)(out[0] + 16 * s), _mm512_castsi512_si128(bytes));
        _mm_storeu_si128((void *)(out[1] + 16 * s), _mm512_extracti32x4_epi32(bytes, 1));
        _mm_storeu_si128((void *)(out[2] + 16 * s), _mm512_extracti32x4_epi32(bytes, 2));
        _mm_storeu_si128((void *)(out[3] + 16 * s), _mm512_extracti32x4_epi32(bytes, 3));
    }
}

VNNI static void across_rows(Across across, const uint8_t *in[ROWS], uint8_t *out[ROWS]) {
    if (across.span > 64) return across_with(across, in, out, across.groups, true);
    if (across.groups == 1) return across_with(across, in, out, 1, false);  // unrolled
    if (across.groups == 2) return across_with(across, in, out, 2, false);
    across_with(across, in, out, across.groups, false);
}

VNNI INLINE void down_with(const uint8_t **rows, Digits *digits, int groups, uint8_t *out,
                           int count) {
    for (int at = 0; at < count; at += 64) {
        __mmask64 inside = first_bytes(count - at);
        __m512i sums[4][3], v[4];
        start_sums(sums);
        for (int g = 0; g < groups; g++) {
            for (int i = 0; i < 4; i++)
                v[i] = _mm512_maskz_loadu_epi8(inside, rows[4 * g + i] + at);
            __m512i low[] = {_mm512_unpacklo_epi8(v[0], v[1]), _mm512_unpacklo_epi8(v[2], v[3])};
            __m512i high[] = {_mm512_unpackhi_epi8(v[0], v[1]), _mm512_unpackhi_epi8(v[2], v[3])};
            v[0] = _mm512_unpacklo_epi16(low[0], low[1]),
            v[1] = _mm512_unpackhi_epi16(low[0], low[1]);
            v[2] = _mm512_unpacklo_epi16(high[0], high[1]),
            v[3] = _mm512_unpackhi_epi16(high[0], high[1]);
            for (int i = 0; i < 4; i++)
                for (int d = 0; d < 3; d++)
                    sums[i][d] =
                        _mm512_dpbusd_epi32(sums[i][d], v[i], _mm512_set1_epi32(digits[g][d]));
        }
        _mm512_mask_storeu_epi8(out + at, inside, finish_sums(sums));
    }
}

// Row `y` of the result, from rows that lie in a ring of `from.height`.
VNNI static void down_row(Image from, Axis lines, Digits *digits, int y, const uint8_t **rows,
                          uint8_t *out) {
    int groups = (lines.count[y] + 3) / 4;
    for (int i = 0, slot = lines.first[y] % from.height; i < 4 * groups; i++) {
        rows[i] = row_of(from, slot);
        if (i + 1 < lines.count[y] && ++slot == from.height) slot = 0;
    }
    digits += (size_t)y * lines.taps / 4;
    if (groups == 1) return down_with(rows, digits, 1, out, 3 * from.width);  // unrolled
    if (groups == 2) return down_with(rows, digits, 2, out, 3 * from.width);
    down_with(rows, digits, groups, out, 3 * from.width);
}

VNNI static bool run(Image from, Image to, Axis lines, Axis columns, int taps, bool down_first,
                     Buffer *work) {
    Across across = {
        .count = (3 * to.width + 15) / 16, .groups = (taps + 3) / 4, .bytes_in = 3 * from.width};
    Image ring = {.stride = round_up(3 * to.width, 64), lines.taps + ROWS, .width = to.width};
    Image tall = {.stride = round_up(3 * from.width, 64), down_first ? ROWS : 0, .width = from.width};
    Digits *digits_down, *digits_across;
    const uint8_t **rows, *in[ROWS];
    uint8_t *out[ROWS];
    if (!SHARE(work, PART(across.stretches, across.count),
               PART(across.digits, (size_t)across.count * across.groups),
               PART(digits_down, (size_t)to.height * lines.taps / 4),
               PART(digits_across, (size_t)to.width * columns.taps / 4), PART(rows, lines.taps),
               PART(ring.pixels, ring.stride * ring.height),
               PART(tall.pixels, tall.stride * tall.height)))
        return false;
    if (!cut_weights(lines, digits_down) || !cut_weights(columns, digits_across)) return false;
    if ((across.span = arrange(across, columns, digits_across)) > 128) return false;
    for (int y = 0; down_first && y < to.height; y += ROWS) {
        int count = least(ROWS, to.height - y);
        for (int i = 0; i < ROWS; i++) in[i] = row_of(tall, i), out[i] = row_of(ring, i);
        for (int i = 0; i < count; i++)
            down_row(from, lines, digits_down, y + i, rows, row_of(tall, i));
        across_rows(across, in, out);
        for (int i = 0; i < count; i++) memcpy(row_of(to, y + i), out[i], 3 * to.width);
    }
    for (int y = 0, ready = lines.first[0]; !down_first && y < to.height; y++) {
        for (; ready < lines.first[y] + lines.count[y]; ready += ROWS) {
            for (int i = 0; i < ROWS; i++) {
                in[i] = row_of(from, least(ready + i, from.height - 1));
                out[i] = row_of(ring, (ready + i) % ring.height);
            }
            across_rows(across, in, out);
        }
        down_row(ring, lines, digits_down, y, rows, row_of(to, y));
    }
    return true;
}

bool resize_by_dot_products(Image from, Image to, Axis lines, Axis columns, int taps_across,
                            bool down_first) {
    if (!__builtin_cpu_supports("avx512vnni")) return false;
    Buffer work = {0};
    bool is_done = run(from, to, lines, columns, taps_across, down_first, &work);
    free(work.memory);
    return is_done;
}
#endif
