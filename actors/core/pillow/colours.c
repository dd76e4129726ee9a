// Pillow's steps that treat each pixel alone.
#include "call.h"

INLINE uint8_t blended(int base, int value, float alpha) {
    return clamp((int)(base + alpha * (value - base)), 0, 255);
}

// Image.blend, towards `from`. Arguments: alpha, and the Image to start from. With a stride of 0,
// that is one row.
KERNEL(pillow_blend) {
    float alpha = (float)arguments[0];
    Image base = unpacked(arguments + 1);
    for (int y = 0; y < to.height; y++) {
        const uint8_t *bases = row_of(base, y), *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        for (int i = 0; i < 3 * to.width; i++) out[i] = blended(bases[i], row[i], alpha);
    }
    return true;
}

#if HAVE_AVX2
// Sixteen pixels at a time. Green's weight is too large for 16 bits, so it comes in two halves.
AVX512 static bool grey_avx512(Image from, Image to) {
    __m512i reds_greens = EACH_BYTE(i / 4 * 3 + i / 2 % 2),
            greens_blues = EACH_BYTE(i / 4 * 3 + i / 2 % 2 + 1);
    __m512i first = _mm512_set1_epi32(19595 | 19235 << 16),
            second = _mm512_set1_epi32(19235 | 7471 << 16);
    __m512i order = EACH_BYTE(i / 3 * 4 + 2), half = _mm512_set1_epi32(1 << 15);
    for (int y = 0; y < to.height; y++)
        for (int at = 0; at < 3 * to.width; at += 48) {
            __mmask64 inside = first_bytes(least(48, 3 * to.width - at));
            __m512i bytes = _mm512_maskz_loadu_epi8(inside, row_of(from, y) + at);
            __m512i sums = _mm512_add_epi32(
                _mm512_madd_epi16(_mm512_maskz_permutexvar_epi8(EVERY_SECOND, reds_greens, bytes),
                                  first),
                _mm512_madd_epi16(_mm512_maskz_permutexvar_epi8(EVERY_SECOND, greens_blues, bytes),
                                  second));
            _mm512_mask_storeu_epi8(row_of(to, y) + at, inside,
                                    _mm512_permutexvar_epi8(order, _mm512_add_epi32(sums, half)));
        }
    return true;
}
#endif

// convert("L"), into all three channels.
KERNEL(pillow_grey) {
    join_rows(&from, &to);
    if (IF_AVX512(grey_avx512(from, to))) return true;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        for (size_t i = 0; i < 3 * (size_t)to.width; i += 3)
            out[i] = out[i + 1] = out[i + 2] =
                (19595 * row[i] + 38470 * row[i + 1] + 7471 * row[i + 2] + (1 << 15)) >> 16;
    }
    return true;
}

// Image.histogram. Argument: how many channels to count. `to` holds 256 uint32 for each.
KERNEL(pillow_histogram) {
    int channels = (int)arguments[0];
    uint32_t counts[4][3][256] = {0};  // four, so that equal neighbours do not wait for each other
    for (int y = 0; y < from.height; y++)
        for (int c = 0; c < channels; c++) {
            const uint8_t *row = row_of(from, y) + c;
            int x = 0;
            for (; x + 4 <= from.width; x += 4)
                for (int i = 0; i < 4; i++) counts[i][c][row[3 * (x + i)]]++;
            for (; x < from.width; x++) counts[0][c][row[3 * x]]++;
        }
    for (int i = 1; i < 4; i++)
        for (int c = 0; c < channels; c++)
            for (int level = 0; level < 256; level++) counts[0][c][level] += counts[i][c][level];
    memcpy(to.pixels, counts, channels * sizeof **counts);
    return true;
}

// Of all bytes. `to` holds one uint64.
KERNEL(sum) {
    uint64_t total = 0;
    for (int y = 0; y < from.height; y++) {
        uint32_t sum = 0;
        for (int i = 0; i < 3 * from.width; i++) sum += row_of(from, y)[i];
        total += sum;
    }
    memcpy(to.pixels, &total, sizeof total);
    return true;
}

enum { RUN = 256 };

// Nested `?:` would become branches, which are not vectorised.
INLINE int pick(bool first, int a, int b) { return (-first & (a ^ b)) ^ b; }

// To Pillow's HSV of three bytes and back. Where Pillow has doubles and this has none, the bytes
// are the same for all 2^24 colours.
INLINE void turn(uint8_t planes[3][RUN], int shift) {
    for (int i = 0; i < RUN; i++) {
        int red = planes[0][i], green = planes[1][i], blue = planes[2][i];
        int high = most(most(red, green), blue), spread = high - least(least(red, green), blue);
        bool is_red = red == high, is_green = green == high;
        float divisor = most(spread, 1);
        float ahead = (high - pick(is_red, blue, pick(is_green, red, green))) / divisor;
        float behind = (high - pick(is_red, green, pick(is_green, blue, red))) / divisor;
        float sixths = (float)(pick(is_red, 0, pick(is_green, 2, 4)) + (double)ahead - behind);
        float turns = (float)(sixths * (1 / 6.0) + (sixths < 0));
        int hue = ((int)(turns * 255.0) + shift) & 255;
        float saturation = (int)(spread * 255.0f / most(high, 1));
        int sector = (int)(hue * (6 / 255.0f) + 0.001f), part = 6 * hue - 255 * sector;
        float fall = saturation * pick(sector & 1, part, 255 - part);
        int low = (int)(high * (255 - saturation) * (1 / 255.0f) + 0.5f);
        int middle = (int)(high * (65025 - fall) * (1 / 65025.0) + 0.5);
        sector = pick(sector == 6, 0, sector);
        planes[0][i] = pick((sector == 1) | (sector == 4), middle,
                            pick((sector == 0) | (sector == 5), high, low));
        planes[1][i] = pick((sector == 0) | (sector == 3), middle, pick(sector < 3, high, low));
        planes[2][i] = pick((sector == 2) | (sector == 5), middle, pick(sector > 2, high, low));
    }
}

// convert("HSV"), a shift of the hue, and convert("RGB"). Argument: the shift, of 256.
KERNEL(pillow_hue) {
    uint8_t planes[3][RUN] = {0};
    join_rows(&from, &to);
    for (int y = 0; y < to.height; y++)
        for (int x = 0; x < to.width; x += RUN) {
            const uint8_t *row = row_of(from, y) + 3 * (size_t)x;
            uint8_t *out = row_of(to, y) + 3 * (size_t)x;
            size_t run = least(RUN, to.width - x);
            for (size_t i = 0; i < run; i++)
                for (int c = 0; c < 3; c++) planes[c][i] = row[3 * i + c];
            turn(planes, (int)arguments[0]);
            for (size_t i = 0; i < run; i++)
                for (int c = 0; c < 3; c++) out[3 * i + c] = planes[c][i];
        }
    return true;
}
