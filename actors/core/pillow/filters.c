// Pillow's ImageFilter.
#include "../kernels/kernel.h"

enum { PASSES = 3, MOST_REACH = 16, RUN = 64 };

// A box of 2 * reach + 1 whole pixels, and a part of the next on each side. Weights have 24 bits.
typedef struct {
    int reach;
    uint32_t whole, part;
} Box;

// Of which three in a row have this standard deviation. It rounds as Pillow does.
INLINE Box box_of(float deviation) {
    float variance = deviation * deviation / PASSES, length = (float)sqrt(12.0 * variance + 1);
    float reach = (float)floor((length - 1.0) / 2);
    float more = (2 * reach + 1) * (reach * (reach + 1) - 3 * variance);
    float radius = reach + more / (6 * (variance - (reach + 1) * (reach + 1)));
    Box box = {(int)radius, (uint32_t)((1 << 24) / (2 * radius + 1)), 0};
    box.part = ((1 << 24) - (2 * box.reach + 1) * box.whole) / 2;
    return box;
}

#if HAVE_AVX2
WIDE INLINE __m256i load_16(const uint8_t *at) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((void *)at));
}

// In 16 bits: each weight is its two low bytes and its top, and the sum's top two bytes are made.
WIDE INLINE __m256i box_16(const uint8_t **lines, Box box, size_t at, int reach) {
    __m256i sum = load_16(lines[1] + at);
    for (int line = 2; line <= 2 * reach + 1; line++)
        sum = _mm256_add_epi16(sum, load_16(lines[line] + at));
    __m256i ends = _mm256_add_epi16(load_16(lines[0] + at), load_16(lines[2 * reach + 2] + at));
    __m256i whole = _mm256_set1_epi16(box.whole), part = _mm256_set1_epi16(box.part);
    // The mean of the low halves, rounded down, has their sum's carry in its top bit.
    __m256i carry =
        ~_mm256_avg_epu16(~_mm256_mullo_epi16(sum, whole), ~_mm256_mullo_epi16(ends, part));
    __m256i high = _mm256_add_epi16(_mm256_mulhi_epu16(sum, whole), _mm256_mulhi_epu16(ends, part));
    high = _mm256_add_epi16(high, _mm256_mullo_epi16(sum, _mm256_set1_epi16(box.whole >> 16)));
    high = _mm256_add_epi16(high, _mm256_mullo_epi16(ends, _mm256_set1_epi16(box.part >> 16)));
    high = _mm256_add_epi16(high, _mm256_srli_epi16(carry, 15));
    return _mm256_srli_epi16(_mm256_add_epi16(high, _mm256_set1_epi16(128)), 8);
}

WIDE INLINE size_t box_with(const uint8_t **lines, Box box, uint8_t *restrict out, size_t count,
                            int reach) {
    for (size_t at = 0; at < count; at += 32) {
        __m256i bytes =
            _mm256_packus_epi16(box_16(lines, box, at, reach), box_16(lines, box, at + 16, reach));
        store_32(out + at, _mm256_permute4x64_epi64(bytes, 0xD8));
    }
    return count;
}

WIDE static size_t box_wide(const uint8_t **restrict lines, Box box, uint8_t *restrict out,
                            size_t count) {
    if (box.reach == 0) return box_with(lines, box, out, count, 0);  // unrolled
    if (box.reach == 1) return box_with(lines, box, out, count, 1);
    return box_with(lines, box, out, count, box.reach);
}
#endif

// `lines` are the box's pixels and the two beside it. `count` is a multiple of RUN.
INLINE void box_blur(const uint8_t **lines, Box box, uint8_t *out, size_t count) {
    for (size_t at = IF_WIDE(box_wide(lines, box, out, count)); at < count; at += RUN) {
        uint32_t sums[RUN];
        for (int i = 0; i < RUN; i++)
            sums[i] = (lines[0][at + i] + lines[2 * box.reach + 2][at + i]) * box.part + (1 << 23);
        for (int line = 1; line <= 2 * box.reach + 1; line++)
            for (int i = 0; i < RUN; i++) sums[i] += lines[line][at + i] * box.whole;
        for (int i = 0; i < RUN; i++) out[at + i] = sums[i] >> 24;
    }
}

// ImageFilter.GaussianBlur. Arguments: the radius across and down.
KERNEL(pillow_blur) {
    if (!(fabs(arguments[0]) < MOST_REACH && fabs(arguments[1]) < MOST_REACH)) return false;
    Box across = box_of((float)arguments[0]), down = box_of((float)arguments[1]);
    size_t count = 3 * (size_t)to.width, pitch = round_up(count, RUN);
    // A pass works on all rows before the next, so that it reads nothing that was just written.
    Image images[2] = {{.stride = pitch + 2 * RUN}, {.stride = pitch + 2 * RUN}};
    size_t size = images[0].stride * to.height;
    uint8_t *memory = buffer_reserve(work, 2 * size);
    if (!memory) return false;
    images[0].pixels = memory + RUN, images[1].pixels = memory + size + RUN;
    const uint8_t *lines[2 * MOST_REACH + 3];
    for (int y = 0; y < to.height; y++) memcpy(row_of(images[0], y), row_of(from, y), count);
    for (int pass = 0; pass < 2 * PASSES; pass++) {
        Image in = images[pass % 2], out = images[1 - pass % 2];
        Box box = pass < PASSES ? across : down;
        for (int y = 0; pass < PASSES && y < to.height; y++)
            for (int i = 0; i <= box.reach; i++) {
                memcpy(row_of(in, y) - 3 * i - 3, row_of(in, y), 3);
                memcpy(row_of(in, y) + count + 3 * i, row_of(in, y) + count - 3, 3);
            }
        for (int y = 0; y < to.height; y++) {
            for (int i = -box.reach - 1; i <= box.reach + 1; i++)
                lines[i + box.reach + 1] = pass < PASSES
                                               ? row_of(in, y) + 3 * i
                                               : row_of(in, clamp(y + i, 0, to.height - 1));
            box_blur(lines, box, row_of(out, y), pitch);
        }
    }
    for (int y = 0; y < to.height; y++) memcpy(row_of(to, y), row_of(images[0], y), count);
    return true;
}

// A filter of 3x3 pixels. The outermost pixels stay. Arguments: the divisor, the offset, and the
// weights from the row below upwards.
KERNEL(pillow_filter) {
    float weights[9], offset = (float)arguments[1] + 0.5f, *ring[3];
    for (int i = 0; i < 9; i++) weights[i] = (float)arguments[2 + i] / (float)arguments[0];
    int count = 3 * to.width;
    if (!SHARE(work, PART(ring[0], count), PART(ring[1], count), PART(ring[2], count)))
        return false;
    for (int y = 0; y < to.height; y++) {
        const uint8_t *row = row_of(from, y);
        float *restrict newest = ring[y % 3];
        memcpy(row_of(to, y), row, count);
        for (int at = 0; at < count; at++) newest[at] = row[at];
        if (y < 2) continue;
        const float *rows[3] = {newest, ring[(y - 1) % 3], ring[(y - 2) % 3]};
        uint8_t *restrict out = row_of(to, y - 1) + 3;
        for (int at = 0; at < count - 6; at++) {
            float sum = offset;
            for (int i = 0; i < 3; i++)
                sum += rows[i][at] * weights[3 * i] + rows[i][at + 3] * weights[3 * i + 1] +
                       rows[i][at + 6] * weights[3 * i + 2];
            out[at] = clamp((int)sum, 0, 255);
        }
    }
    return true;
}
