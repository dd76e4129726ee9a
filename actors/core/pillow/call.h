// How actors/deferred/kernels.py writes an image.
#pragma once

#include "../kernels/kernel.h"

typedef struct {
    uint8_t *pixels;
    size_t stride;
    int height, width;
} Packed;

INLINE Image unpacked(const void *bytes) {
    Packed packed;
    memcpy(&packed, bytes, sizeof packed);
    return (Image){packed.pixels, packed.stride, packed.height, .width = packed.width};
}
