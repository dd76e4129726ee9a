// Kernels that mix a pixel's channels.
#include "kernel.h"

typedef struct {
    uint8_t red, green, blue;
} Pixel;

#define EACH_PIXEL(function, ...)                                                           \
    join_rows(&from, &to);                                                                  \
    for (int y = 0; y < to.height; y++) {                                                   \
        const uint8_t *row = row_of(from, y);                                               \
        uint8_t *restrict out = row_of(to, y);                                              \
        for (size_t i = 0; i < 3 * (size_t)to.width; i += 3) {                              \
            Pixel new = function((Pixel){row[i], row[i + 1], row[i + 2]}, ##__VA_ARGS__);   \
            out[i] = new.red, out[i + 1] = new.green, out[i + 2] = new.blue;                \
        }                                                                                   \
    }

INLINE uint8_t lower(uint8_t a, uint8_t b) { return a < b ? a : b; }
INLINE uint8_t higher(uint8_t a, uint8_t b) { return a > b ? a : b; }
INLINE uint8_t lowest(Pixel p) { return lower(lower(p.red, p.green), p.blue); }
INLINE uint8_t highest(Pixel p) { return higher(higher(p.red, p.green), p.blue); }

#if HAVE_AVX2
WIDE INLINE __m256i pair_of(int low, int high) {
    return _mm256_unpacklo_epi16(_mm256_set1_epi16(low), _mm256_set1_epi16(high));
}

// Four pixels in each half. The second half is read from four bytes early, to end with the eighth.
WIDE static int mix_wide(Image from, Image to, int m[3][3], int bits) {
    __m256i first[3], second[3];
    for (int c = 0; c < 3; c++)
        first[c] = pair_of(m[c][0], m[c][1]), second[c] = pair_of(m[c][2], 1 << (bits - 1));
    __m256i early = _mm256_setr_m128i(_mm_setzero_si128(), _mm_set1_epi16(4));
    __m256i reds_greens = PLACES(0, -1, 1, -1, 3, -1, 4, -1, 6, -1, 7, -1, 9, -1, 10, -1);
    __m256i blues = PLACES(2, -1, -9, -1, 5, -1, -9, -1, 8, -1, -9, -1, 11, -1, -9, -1);
    reds_greens = _mm256_add_epi8(reds_greens, early), blues = _mm256_add_epi8(blues, early);
    int whole = to.width / 8 * 8;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *out = row_of(to, y);
        for (int at = 0; at < 3 * whole; at += 24) {
            __m256i bytes = load_halves(row + at, row + at + 8), sums[3];
            __m256i red_green = _mm256_shuffle_epi8(bytes, reds_greens);
            __m256i blue_one = _mm256_or_si256(_mm256_shuffle_epi8(bytes, blues), pair_of(0, 1));
            for (int c = 0; c < 3; c++) {
                sums[c] = _mm256_add_epi32(_mm256_madd_epi16(red_green, first[c]),
                                           _mm256_madd_epi16(blue_one, second[c]));
                sums[c] = _mm256_srav_epi32(sums[c], _mm256_set1_epi32(bits));
            }
            bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                        _mm256_packs_epi32(sums[2], sums[2]));
            store_24(out + at, SHUFFLE(bytes, 0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0));
        }
    }
    return whole;
}

// Sixteen pixels at a time.
AVX512 static bool mix_avx512(Image from, Image to, int m[3][3], int bits) {
    __m512i first[3], second[3], shift = _mm512_set1_epi32(bits);
    for (int c = 0; c < 3; c++) {
        first[c] = _mm512_broadcast_i32x8(pair_of(m[c][0], m[c][1]));
        second[c] = _mm512_broadcast_i32x8(pair_of(m[c][2], 1 << (bits - 1)));
    }
    __m512i reds_greens = EACH_BYTE(i / 4 * 3 + i / 2 % 2), blues = EACH_BYTE(i / 4 * 3 + 2);
    __m512i order = EACH_BYTE(i / 12 * 16 + i % 3 * 4 + i / 3 % 4), one = _mm512_set1_epi32(1 << 16);
    join_rows(&from, &to);
    for (int y = 0; y < to.height; y++)
        for (int at = 0; at < 3 * to.width; at += 48) {
            __mmask64 inside = _bzhi_u64(~0ull, least(48, 3 * to.width - at));
            __m512i bytes = _mm512_maskz_loadu_epi8(inside, row_of(from, y) + at), sums[3];
            __m512i red_green = _mm512_maskz_permutexvar_epi8(EVERY_SECOND, reds_greens, bytes);
            __m512i blue_one = _mm512_mask_permutexvar_epi8(one, EVERY_FOURTH, blues, bytes);
            for (int c = 0; c < 3; c++)
                sums[c] = _mm512_srav_epi32(_mm512_add_epi32(_mm512_madd_epi16(red_green, first[c]),
                                                             _mm512_madd_epi16(blue_one, second[c])),
                                            shift);
            bytes = _mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]),
                                        _mm512_packs_epi32(sums[2], sums[2]));
            _mm512_mask_storeu_epi8(row_of(to, y) + at, inside, _mm512_permutexvar_epi8(order, bytes));
        }
    return true;
}
#endif

// By a matrix with so many bits after the point.
INLINE bool mix(Image from, Image to, int m[3][3], int bits) {
    bool is_narrow = true;  // enough for 16-bit multiplications
    for (int i = 0; i < 9; i++) is_narrow &= m[i / 3][i % 3] == (int16_t)m[i / 3][i % 3];
    if (is_narrow && IF_AVX512(mix_avx512(from, to, m, bits))) return true;
    int done = is_narrow ? IF_WIDE(mix_wide(from, to, m, bits)) : 0;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        for (int i = 3 * done; i < 3 * to.width; i += 3)
            for (int c = 0; c < 3; c++) {
                int sum = row[i] * m[c][0] + row[i + 1] * m[c][1] + row[i + 2] * m[c][2];
                out[i + c] = clamp((sum + (1 << (bits - 1))) >> bits, 0, 255);
            }
    }
    return true;
}

// Argument: the factor.
KERNEL(saturation) {
    static const double GREY[3] = {0.299, 0.587, 0.114};
    int m[3][3];
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < 3; i++)
            m[c][i] = nearest((float)(GREY[i] + arguments[0] * ((i == c) - GREY[i])) * 1024);
    return mix(from, to, m, 10);
}

KERNEL(grey) {
    int m[3][3] = {{9798, 19235, 3735}, {9798, 19235, 3735}, {9798, 19235, 3735}};
    return mix(from, to, m, 15);
}

// The highest channel stays, and the distances below it grow by one factor.
INLINE Pixel saturated(Pixel p, float factor) {
    uint8_t high = highest(p), low = lowest(p), spread = high - low;
    uint8_t gap = high - (uint8_t)(p.red ^ p.green ^ p.blue ^ high ^ low);
    float wanted = least(high, nearest(spread * factor));
    uint8_t new_low = high - (uint8_t)(int)wanted;
    uint8_t new_middle = high - (uint8_t)nearest(gap * wanted / higher(spread, 1));
#define MOVED(value) (value == high ? high : value == low ? new_low : new_middle)
    return (Pixel){MOVED(p.red), MOVED(p.green), MOVED(p.blue)};
}

// Argument: the factor.
KERNEL(hsv_saturation) {
    float factor = (float)arguments[0];
    EACH_PIXEL(saturated, factor)
    return true;
}

INLINE int16_t smaller(int16_t a, int16_t b) { return a < b ? a : b; }

// From -1 to 2 turns of the circle, to less than one. Unsigned, a negative value is a large one.
INLINE int16_t around(int16_t place, int16_t circle) {
    uint16_t a = place, b = place + circle, c = place - circle;
    a = a < b ? a : b;
    return a < c ? a : c;
}

// A channel is highest for a third of the circle about its own hue, and falls to either side.
INLINE uint8_t channel_at(int16_t place, int16_t high, int16_t spread) {
    int16_t circle = 6 * spread, ahead = around(place, circle);
    int16_t fall = smaller(smaller(ahead, circle - ahead) - spread, spread);
    return high - (fall > 0 ? fall : 0);
}

// The highest and lowest values stay. Hues lie on a circle of six times the spread between them, so
// that one step along it moves one channel by one level. The turn is in sixths, with two bytes after the point.
INLINE Pixel turned(Pixel p, uint8_t sixths, uint8_t coarse, uint8_t fine) {
    int16_t red = p.red, green = p.green, blue = p.blue, high = highest(p), spread = high - lowest(p);
    int16_t of_red = green - blue, of_green = 2 * spread + blue - red, hue = 4 * spread + red - green;
    hue = green == high ? of_green : hue;
    hue = red == high ? of_red : hue;
    uint16_t part = spread * coarse + ((uint16_t)(spread * fine) >> 8) + 128;
    hue += spread * sixths + (part >> 8);
    return (Pixel){channel_at(hue, high, spread), channel_at(hue - 2 * spread, high, spread),
                   channel_at(hue - 4 * spread, high, spread)};
}

// Argument: turns, from 0 to 1.
KERNEL(hue) {
    int sixths = (int)(6 * 65536 * arguments[0] + 0.5);
    EACH_PIXEL(turned, sixths >> 16, sixths >> 8, sixths)
    return true;
}
