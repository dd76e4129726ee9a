// Decodes one rectangle of a JPEG to the very bytes that libjpeg-turbo gives for it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../cpu.h"

// Any status but JPEG_OK means that the file goes to libjpeg-turbo, which has the last word.
typedef enum {
    JPEG_OK,
    JPEG_UNSUPPORTED,  // progressive, arithmetic, CMYK, a rare layout
    JPEG_IRREGULAR,    // damaged, or open to more than one reading
    JPEG_BAD_CROP,     // empty, or not within the image
    JPEG_NO_MEMORY,
} JpegStatus;

// Tables and buffers that one thread keeps from image to image.
typedef struct JpegDecoder JpegDecoder;

EXPORT JpegDecoder *jpeg_decoder_new(void);  // NULL without memory
EXPORT void jpeg_decoder_free(JpegDecoder *decoder);

// The crop is of the upright image, as the EXIF `orientation` from 1 to 8 defines that. Writes
// `height` rows of exactly 3 * `width` bytes, `stride` bytes apart, and may have written some when
// it declines. Unless the file `is_checked` already, all of its scan must be sound.
EXPORT JpegStatus jpeg_decode_crop(JpegDecoder *decoder, const uint8_t *data, size_t size,
                                   bool is_checked, int orientation, int top, int left, int height,
                                   int width, uint8_t *rgb, size_t stride);

// Reads the scan to its end without making pixels. It takes any subsampling of the chroma.
EXPORT JpegStatus jpeg_check(JpegDecoder *decoder, const uint8_t *data, size_t size);

// Checks the header, the tables and the scan's markers, but not its codes, and gives the height,
// width and components. libjpeg-turbo decodes what passes with at most a warning.
EXPORT JpegStatus jpeg_check_markers(JpegDecoder *decoder, const uint8_t *data, size_t size,
                                     int shape[3]);
