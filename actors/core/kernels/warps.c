// Kernels that take each pixel from a place of its own.
#include "kernel.h"

typedef enum { NEAREST = 1, BILINEAR = 2, BICUBIC = 4 } Taps;  // along each axis

enum { RUN = 64 };  // pixels that are made together

typedef struct {
    Image image;
    uint32_t fill;  // like all pixels here, with red in the lowest byte
    bool is_mirrored;
} Source;

INLINE uint32_t pixel_at(const uint8_t *at) { return at[0] | at[1] << 8 | at[2] << 16; }

// The same with one load, which takes a byte more.
INLINE uint32_t word_at(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap32(word);
}

static uint32_t anywhere(const Source *s, int y, int x) {
    Image image = s->image;
    if (s->is_mirrored) y = reflected(y, image.height), x = reflected(x, image.width);
    bool is_inside = (unsigned)y < (unsigned)image.height && (unsigned)x < (unsigned)image.width;
    return is_inside ? pixel_at(row_of(image, y) + 3 * x) : s->fill;
}

// Along one axis: the first tap of each place, and the weights from there.
typedef struct {
    int first[RUN];
    float weights[BICUBIC][RUN];
} Places;

// The bicubic weights have a = -0.75.
INLINE void find_taps(const float *places, Taps taps, Places *restrict p) {
    float shares[RUN], back = taps == NEAREST ? 0 : 1, before = taps == BICUBIC ? 1 : 0;
    for (int i = 0; i < RUN; i++) {
        float place = fabsf(places[i]) < 0x1p22f ? places[i] : -0x1p21f;
        float whole = place + 0x1.8p23f - 0x1.8p23f;  // as in nearest()
        whole -= place < whole ? back : 0;
        p->first[i] = (int)(whole - before), shares[i] = place - whole;
    }
    for (int i = 0; taps == BILINEAR && i < RUN; i++)
        p->weights[0][i] = 1 - shares[i], p->weights[1][i] = shares[i];
    for (int i = 0; taps == BICUBIC && i < RUN; i++) {
        float t = shares[i], u = 1 - t;
        p->weights[0][i] = -0.75f * t * u * u, p->weights[1][i] = (1.25f * t - 2.25f) * t * t + 1;
        p->weights[3][i] = -0.75f * u * t * t, p->weights[2][i] = (1.25f * u - 2.25f) * u * u + 1;
    }
}

typedef uint32_t Pixels[BICUBIC * BICUBIC][RUN];  // by tap

INLINE void fetch_with(const Source *s, const int *tops, const int *lefts, int taps,
                       uint32_t (*restrict pixels)[RUN], int count) {
    const Image image = s->image;
    unsigned rows = most(image.height - taps + 1, 0), columns = most(image.width - taps, 0);
    for (int i = 0; i < count; i++) {
        int top = tops[i], left = lefts[i];
        if (LIKELY((unsigned)top < rows && (unsigned)left < columns)) {
            const uint8_t *corner = row_of(image, top) + 3 * left;
#pragma GCC unroll 16
            for (int k = 0; k < taps * taps; k++)
                pixels[k][i] = word_at(corner + k / taps * image.stride + k % taps * 3);
        } else if (!s->is_mirrored &&
                   (top <= -taps || top >= image.height || left <= -taps || left >= image.width)) {
            for (int k = 0; k < taps * taps; k++) pixels[k][i] = s->fill;
        } else {
#pragma GCC unroll 1
            for (int k = 0; k < taps * taps; k++)
                pixels[k][i] = anywhere(s, top + k / taps, left + k % taps);
        }
    }
}

INLINE void fetch(const Source *s, const int *tops, const int *lefts, Taps taps, Pixels pixels,
                  int count) {
    if (taps == NEAREST) fetch_with(s, tops, lefts, NEAREST, pixels, count);
    if (taps == BILINEAR) fetch_with(s, tops, lefts, BILINEAR, pixels, count);
    if (taps == BICUBIC) fetch_with(s, tops, lefts, BICUBIC, pixels, count);
}

// The result takes the place of the first tap.
INLINE void interpolate(Pixels pixels, const Places *down, const Places *across, int taps) {
    float sums[3][RUN] = {0};
    for (int y = 0; y < taps; y++)
        for (int x = 0; x < taps; x += 2) {
            const uint32_t *a = pixels[y * taps + x], *b = pixels[y * taps + x + 1];
            const float *u = across->weights[x], *v = across->weights[x + 1], *w = down->weights[y];
            for (int i = 0; i < RUN; i++) {
            // A channel stays in its byte, and is scaled down at the end.
#define ADD(c) \
    sums[c][i] += ((int)(a[i] & 255 << 8 * c) * u[i] + (int)(b[i] & 255 << 8 * c) * v[i]) * w[i]
                ADD(0), ADD(1), ADD(2);
            }
            __asm__("" : : : "memory");  // gcc would merge two rounds, and then not use vectors
        }
    for (int i = 0; i < RUN; i++) {
#define CHANNEL(c) clamp(nearest(sums[c][i] * (1.0f / (1 << 8 * c))), 0, 255) << 8 * c
        pixels[0][i] = CHANNEL(0) | CHANNEL(1) | CHANNEL(2);
    }
}

#if HAVE_AVX2
WIDE static int put_wide(const uint32_t *pixels, uint8_t *out, int count) {
    for (int i = 0; i + 8 <= count; i += 8)
        store_24(out + 3 * i,
                 SHUFFLE(load_32(pixels + i), 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
    return count / 8 * 8;
}
#endif

INLINE void sample(const Source *s, const float *xs, const float *ys, Taps taps, Pixels pixels,
                   uint8_t *out, int count) {
    Places down, across;
    find_taps(ys, taps, &down);
    find_taps(xs, taps, &across);
    fetch(s, down.first, across.first, taps, pixels, count);
    if (taps != NEAREST) interpolate(pixels, &down, &across, taps);
    for (int i = IF_WIDE(put_wide(pixels[0], out, count)); i < count; i++)
        for (int c = 0; c < 3; c++) out[3 * i + c] = pixels[0][i] >> 8 * c;
}

// The first arguments of both kernels: the taps, whether the borders are mirrored, and otherwise
// the colour beyond them. Places are (x, y), with pixel centres at whole numbers.
INLINE bool warp(Image from, Image to, const double *arguments, bool is_affine) {
    Taps taps = (Taps)arguments[0];
    uint8_t fill[3] = {(uint8_t)arguments[2], (uint8_t)arguments[3], (uint8_t)arguments[4]};
    Source source = {from, pixel_at(fill), arguments[1]};
    float m[6], xs[RUN] = {0}, ys[RUN] = {0};
    Pixels pixels = {0};
    const float (*places)[2] = NULL;
    if (!is_affine) memcpy(&places, arguments + 5, sizeof places);
    for (int i = 0; is_affine && i < 6; i++) m[i] = (float)arguments[5 + i];
    for (int y = 0; y < to.height; y++)
        for (int x = 0; x < to.width; x += RUN) {
            int count = least(RUN, to.width - x);
            if (is_affine) {
                for (int i = 0; i < RUN; i++) {  // as in Linear.sources, which label maps follow
                    xs[i] = m[0] * (x + i) + m[1] * y + m[2];
                    ys[i] = m[3] * (x + i) + m[4] * y + m[5];
                }
            } else {
                for (int i = 0; i < count; i++, places++)
                    xs[i] = (*places)[0], ys[i] = (*places)[1];
            }
            sample(&source, xs, ys, taps, pixels, row_of(to, y) + 3 * x, count);
        }
    return true;
}

// Further arguments: the 2x3 matrix from the result to the source.
KERNEL(affine) { return warp(from, to, arguments, true); }

// Further argument: the address of each pixel's place, as two floats.
KERNEL(remap) { return warp(from, to, arguments, false); }
