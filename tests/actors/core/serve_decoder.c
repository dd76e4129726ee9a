// Answers requests for the core's JPEG decoder on the standard streams, for a test under an emulator.
// A request is a Request and the file. An answer is a status byte, and the pixels if there are any.
#include <stdio.h>
#include <stdlib.h>

#include "../../../actors/core/jpeg/jpeg.h"

typedef struct {
    int size, is_checked, orientation, top, left, height, width;  // a height of 0 only checks
} Request;

int main(void) {
    JpegDecoder *decoder = jpeg_decoder_new();
    for (Request r; fread(&r, sizeof r, 1, stdin); fflush(stdout)) {
        size_t bytes = (size_t)r.height * r.width * 3;
        uint8_t *file = malloc(r.size), *rgb = malloc(bytes);
        if (fread(file, 1, r.size, stdin) != (size_t)r.size) return 1;
        JpegStatus status =
            r.height ? jpeg_decode_crop(decoder, file, r.size, r.is_checked, r.orientation, r.top,
                                        r.left, r.height, r.width, rgb, 3 * r.width)
                     : jpeg_check(decoder, file, r.size);
        putchar(status);
        if (status == JPEG_OK) fwrite(rgb, 1, bytes, stdout);
        free(file);
        free(rgb);
    }
}
