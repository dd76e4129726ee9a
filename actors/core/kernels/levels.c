// Kernels that map each channel's levels on their own.
#include "kernel.h"

typedef uint8_t Tables[3][256];

#if HAVE_AVX2
AVX512 static bool look_up_avx512(Image from, Image to, Tables tables) {
    __m512i t[3][4];
    memcpy(t, tables, sizeof t);
    join_rows(&from, &to);
    for (int y = 0; y < to.height; y++)
        for (int at = 0; at < 3 * to.width; at += 192) {
            __m512i v[3], found[3];
            __mmask64 inside[3];
            for (int i = 0; i < 3; i++) {
                inside[i] = first_bytes(3 * to.width - at - 64 * i);
                v[i] = _mm512_maskz_loadu_epi8(inside[i], row_of(from, y) + at + 64 * i);
            }
            for (int c = 0; c < 3; c++) {
                __m512i levels = in_turns(v[c], v[(c + 2) % 3], v[(c + 1) % 3]);
                found[c] = _mm512_mask_blend_epi8(_mm512_movepi8_mask(levels),
                                                  _mm512_permutex2var_epi8(t[c][0], levels, t[c][1]),
                                                  _mm512_permutex2var_epi8(t[c][2], levels, t[c][3]));
            }
            for (int i = 0; i < 3; i++)
                _mm512_mask_storeu_epi8(row_of(to, y) + at + 64 * i, inside[i],
                                        in_turns(found[i], found[(i + 1) % 3], found[(i + 2) % 3]));
        }
    return true;
}
#endif

INLINE bool look_up(Image from, Image to, Tables tables) {
    if (IF_AVX512(look_up_avx512(from, to, tables))) return true;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        for (int x = 0; x < to.width; x++)
            for (int c = 0; c < 3; c++) out[3 * x + c] = tables[c][row[3 * x + c]];
    }
    return true;
}

enum { RUN = 96 };  // bytes that are both whole pixels and whole vectors

#if HAVE_AVX2
WIDE INLINE void scale_32(const uint8_t *row, uint8_t *out, __m256 factor, const float *offsets) {
    __m256i whole[4];
    for (int i = 0; i < 4; i++)
        whole[i] = _mm256_cvtps_epi32(_mm256_fmadd_ps(_mm256_cvtepi32_ps(load_8(row + 8 * i)),
                                                      factor, _mm256_loadu_ps(offsets + 8 * i)));
    store_32(out, pack_32(whole));
}

WIDE static bool scale_wide(Image from, Image to, float factor, const float offsets[3]) {
    int last = 3 * to.width - RUN;
    float repeated[RUN];
    for (int i = 0; i < RUN; i++) repeated[i] = offsets[i % 3];
    for (int y = 0; y < to.height && last >= 0; y++)
        for (int at = 0; at < last + RUN; at += RUN)  // the last run may overlap the one before
            for (int i = 0, start = least(at, last); i < RUN; i += 32)
                scale_32(row_of(from, y) + start + i, row_of(to, y) + start + i,
                         _mm256_set1_ps(factor), repeated + i);
    return last >= 0;
}
#endif

// factor * x + (1 - factor) * the channel's centre.
INLINE bool scale_about(Image from, Image to, double factor, const double centres[3]) {
    float offsets[3];
    for (int c = 0; c < 3; c++) offsets[c] = (float)((1 - factor) * centres[c]);
    if (!cpu_has_avx512() && IF_WIDE(scale_wide(from, to, (float)factor, offsets))) return true;
    Tables tables;
    for (int c = 0; c < 3; c++)
        for (int level = 0; level < 256; level++)
            tables[c][level] = nearest_byte(fmaf(level, (float)factor, offsets[c]));
    return look_up(from, to, tables);
}

INLINE void sum_channels(Image image, double sums[3]) {
    image = joined(image);
    uint64_t totals[3] = {0};
    uint16_t lanes[RUN] = {0};
    int count = 3 * image.width, runs = 0;
    for (int y = 0; y < image.height; y++) {
        const uint8_t *row = row_of(image, y);
        int at = 0;
        for (; at + RUN <= count; at += RUN) {
            for (int i = 0; i < RUN; i++) lanes[i] += row[at + i];
            if (++runs % 256) continue;
            for (int i = 0; i < RUN; i++) totals[i % 3] += lanes[i], lanes[i] = 0;
        }
        for (; at < count; at += 3)
            for (int c = 0; c < 3; c++) totals[c] += row[at + c];
    }
    for (int i = 0; i < RUN; i++) totals[i % 3] += lanes[i];
    for (int c = 0; c < 3; c++) sums[c] = totals[c];
}

// The argument of these three is the factor.
KERNEL(brightness) { return scale_about(from, to, arguments[0], (double[3]){0}); }

KERNEL(contrast) {
    double sums[3];
    sum_channels(from, sums);
    double grey = sums[0] * 0.299 + sums[1] * 0.587 + sums[2] * 0.114;
    double mean = rint(grey * 3 / (3.0 * from.height * from.width));
    return scale_about(from, to, arguments[0], (double[]){mean, mean, mean});
}

KERNEL(channel_contrast) {
    double means[3];
    sum_channels(from, means);
    for (int c = 0; c < 3; c++) means[c] /= (double)from.height * from.width;
    return scale_about(from, to, arguments[0], means);
}

// Arguments: the lowest level that is inverted, and the bits that are then kept.
KERNEL(invert_and_mask) {
    int threshold = (int)arguments[0], mask = (int)arguments[1];
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        uint8_t *restrict out = row_of(to, y);
        for (int i = 0; i < 3 * to.width; i++)
            out[i] = (row[i] < threshold ? row[i] : 255 - row[i]) & mask;
    }
    return true;
}

KERNEL(autocontrast) {
    uint8_t lows[RUN], highs[RUN] = {0};
    memset(lows, 255, RUN);
    for (int y = 0; y < from.height; y++)
        for (int at = 0; at < 3 * from.width; at += RUN) {
            const uint8_t *run = row_of(from, y) + at;
            for (int i = 0, count = least(RUN, 3 * from.width - at); i < count; i++) {
                lows[i] = run[i] < lows[i] ? run[i] : lows[i];
                highs[i] = run[i] > highs[i] ? run[i] : highs[i];
            }
        }
    Tables tables;
    for (int c = 0; c < 3; c++) {
        int low = 255, high = 0;
        for (int i = c; i < RUN; i += 3) low = least(low, lows[i]), high = most(high, highs[i]);
        for (int level = low; level <= high; level++)
            tables[c][level] = low == high ? level : (level - low) * 255 / (high - low);
    }
    return look_up(from, to, tables);
}

INLINE void count_levels(Image image, int64_t counts[3][256]) {
    int64_t halves[2][3][256] = {0};  // two, so that equal neighbours do not wait for each other
    for (int y = 0; y < image.height; y++) {
        const uint8_t *row = row_of(image, y);
        for (int x = 0; x < image.width; x++)
            for (int c = 0; c < 3; c++) halves[x & 1][c][row[3 * x + c]]++;
    }
    for (int c = 0; c < 3; c++)
        for (int level = 0; level < 256; level++)
            counts[c][level] = halves[0][c][level] + halves[1][c][level];
}

KERNEL(equalize) {
    int64_t counts[3][256];
    count_levels(from, counts);
    Tables tables;
    for (int c = 0; c < 3; c++) {
        int highest = 255;
        while (!counts[c][highest]) highest--;
        int64_t step = ((int64_t)from.height * from.width - counts[c][highest]) / 255, below = 0;
        for (int level = 0; level < 256; below += counts[c][level++])
            tables[c][level] = step ? least((below + step / 2) / step, 255) : level;
    }
    return look_up(from, to, tables);
}

Kernel kernel_grey;

// Each grey becomes the share of the pixels that lie above the darkest and not above it.
KERNEL(equalize_grey) {
    Image grey = {.stride = 3 * (size_t)from.width, from.height, from.width};
    if (!SHARE(work, PART(grey.pixels, grey.height * grey.stride))) return false;
    kernel_grey(from, grey, NULL, NULL);
    int64_t counts[3][256], darkest = 0, up_to = 0;
    count_levels(grey, counts);
    Tables tables;
    double others = fmax((double)from.height * from.width - 1, 1);
    for (int level = 0; level < 256; level++) {
        up_to += counts[0][level];
        if (!darkest) darkest = up_to;
        for (int c = 0; c < 3; c++) tables[c][level] = (uint8_t)rint(255.0 * (up_to - darkest) / others);
    }
    return look_up(grey, to, tables);
}

// Image.point. In place of arguments, it takes the three tables.
KERNEL(pillow_point) { return look_up(from, to, (void *)arguments); }
