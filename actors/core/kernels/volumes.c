// Resamples and smooths float32 D,H,W,C volumes, an axis at a time.
#include <stdlib.h>

#include "kernel.h"

// Each place of the result is a weighted sum of so many places of the source.
typedef struct {
    int64_t before, after, taps;
    const int32_t *sources;  // by place and tap, like `weights`
    const float *weights;
} VolumeAxis;

typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
enum { VECTORS = 8, RUN = VECTORS * sizeof(Floats) / sizeof(float) };

// One place of an axis along which lie rows of `count` values.
INLINE void weigh_rows(const VolumeAxis *axis, size_t place, const float *from, float *restrict to,
                       size_t count) {
    const int32_t *sources = axis->sources + place * axis->taps;
    const float *weights = axis->weights + place * axis->taps;
    for (size_t at = 0; count < RUN && at < count; at++) {
        to[at] = 0;
        for (int tap = 0; tap < axis->taps; tap++)
            to[at] += from[sources[tap] * count + at] * weights[tap];
    }
    for (size_t start = 0; count >= RUN && start < count; start += RUN) {
        size_t at =
            start + RUN < count ? start : count - RUN;  // the last run overlaps the one before
        Floats sums[VECTORS] = {0};
        for (int tap = 0; tap < axis->taps; tap++)
            for (int i = 0; i < VECTORS; i++)
                sums[i] += ((const Floats *)(from + sources[tap] * count + at))[i] * weights[tap];
        for (int i = 0; i < VECTORS; i++) ((Floats *)(to + at))[i] = sums[i];
    }
}

// Rows that are turned together, so that each store fills a line of the cache.
enum { BAND = 16 };

INLINE void turn(const float *band, float *to, size_t rows, size_t width, size_t pitch,
                 size_t channels) {
    for (size_t x = 0; x < width; x++)
        for (size_t y = 0; y < rows; y++)
            memcpy(to + (x * pitch + y) * channels, band + (y * width + x) * channels,
                   sizeof(float) * channels);
}

// Along the rows of a plane, which then become its columns.
INLINE void weigh_and_turn(const VolumeAxis *axis, const float *from, float *band, float *to,
                           size_t width, size_t channels) {
    for (int64_t top = 0; top < axis->after; top += BAND, to += BAND * channels) {
        size_t rows = least(BAND, axis->after - top), count = width * channels;
        for (size_t y = 0; y < rows; y++) weigh_rows(axis, top + y, from, band + y * count, count);
        if (channels == 1 && rows == BAND)
            turn(band, to, BAND, width, axis->after, 1);
        else if (channels == 1)
            turn(band, to, rows, width, axis->after, 1);
        else if (channels == 2)
            turn(band, to, rows, width, axis->after, 2);
        else if (channels == 4)
            turn(band, to, rows, width, axis->after, 4);
        else
            turn(band, to, rows, width, axis->after, channels);
    }
}

INLINE bool filter(const float *from, float *to, const VolumeAxis axes[3], size_t channels) {
    size_t height = axes[1].before, width = axes[2].before, rows = axes[1].after;
    size_t plane = height * width * channels, turned = rows * width * channels;
    float *memory = malloc(sizeof(float) * (plane + turned + BAND * (rows + width) * channels));
    for (int64_t z = 0; memory && z < axes[0].after; z++, to += rows * axes[2].after * channels) {
        weigh_rows(&axes[0], z, from, memory, plane);
        weigh_and_turn(&axes[1], memory, memory + plane + turned, memory + plane, width, channels);
        weigh_and_turn(&axes[2], memory + plane, memory + plane + turned, to, rows, channels);
    }
    bool is_done = memory;
    free(memory);
    return is_done;
}

// False without memory.
FOR_EACH_PROCESSOR(filter_volume, filter, (from, to, axes, channels), const float *from, float *to,
                   const VolumeAxis axes[3], size_t channels)
