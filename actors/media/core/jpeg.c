#include "jpeg.h"

#include <stdlib.h>

struct JpegDecoder {
    int unused;
};

JpegDecoder *jpeg_decoder_new(void) { return calloc(1, sizeof(JpegDecoder)); }

void jpeg_decoder_free(JpegDecoder *decoder) { free(decoder); }

JpegStatus jpeg_decode_crop(JpegDecoder *decoder, const uint8_t *data, size_t size, int top,
                            int left, int height, int width, uint8_t *rgb, size_t stride) {
    return JPEG_UNSUPPORTED;
}
