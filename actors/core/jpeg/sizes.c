// Reads the sizes of a whole block's JPEGs. It answers only for the plainest files, and leaves
// every other to read_jpeg_header in actors/codecs/jpeg.py, which has the last word.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "../cpu.h"

enum { SOF0 = 0xC0, SOF1 = 0xC1, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };
enum { APP0 = 0xE0, APP1 = 0xE1, ORIENTATION_TAG = 0x112, SHORT_TYPE = 3 };
enum { SURELY_SMALL = 1 << 24, SECTOR = 512 };

typedef struct {
    int64_t height, width;
    int64_t tiled_at;  // where the scan's header starts if the file has restarts, or else 0
} Size;

static size_t number(const uint8_t *at, int bytes, bool is_big) {
    size_t value = 0;
    for (int i = 0; i < bytes; i++) value = value << 8 | at[is_big ? i : bytes - 1 - i];
    return value;
}

// Whether an Exif segment's first directory is whole, and gives no orientation other than 1.
static bool is_upright(const uint8_t *segment, size_t size) {
    if (size < 14) return false;
    const uint8_t *tiff = segment + 6;
    bool is_big = !memcmp(segment, "Exif\0\0MM\0*", 10);
    if (!is_big && memcmp(segment, "Exif\0\0II*\0", 10)) return false;
    size_t at = number(tiff + 4, 4, is_big), end = size - 6;
    if (at + 2 > end) return false;
    size_t entries = number(tiff + at, 2, is_big);
    if (at + 2 + 12 * entries > end) return false;
    for (const uint8_t *entry = tiff + at + 2; entries--; entry += 12)
        if (number(entry, 2, is_big) == ORIENTATION_TAG &&
            (number(entry + 2, 2, is_big) != SHORT_TYPE || number(entry + 4, 4, is_big) != 1 ||
             number(entry + 8, 2, is_big) != 1))
            return false;
    return true;
}

// Any 512 zeros in a row hold one of the words that this looks at.
static bool may_have_lost_sector(const uint8_t *scan, size_t size) {
    bool found = false;
    for (size_t at = 0; at + 8 <= size; at += SECTOR - 8)
        found |= !memcmp(scan + at, &(uint64_t){0}, 8);
    return found;
}

static Size size_of(const uint8_t *data, size_t size, bool exif) {
    const Size none = {0};
    if (size < 12 || number(data, 2, true) != 0xFFD8 || number(data + size - 2, 2, true) != 0xFFD9)
        return none;
    const uint8_t *frame = NULL;
    size_t at = 2, length, restarts = 0;
    for (;; at += 2 + length) {
        if (at + 10 > size || data[at] != 0xFF) return none;
        const uint8_t marker = data[at + 1], *body = data + at + 4;
        length = number(data + at + 2, 2, true);
        if (length < 2 || at + 2 + length > size) return none;
        if (marker == SOS) break;
        if (marker == SOF0 || marker == SOF1)
            frame = body;
        else if (marker == DRI)
            restarts = number(body, 2, true);
        else if (marker == APP1 && exif && !memcmp(body, "Exif", 5)) {
            if (!is_upright(body, length - 2)) return none;
        } else if (marker != DHT && marker != DQT && (marker < APP0 || marker == 0xFF))
            return none;
    }
    if (!frame || frame[0] != 8 || frame[5] != data[at + 4]) return none;
    Size found = {number(frame + 1, 2, true), number(frame + 3, 2, true), restarts ? at : 0};
    if (!found.width || found.height * found.width > SURELY_SMALL) return none;
    at += 2 + length;
    return may_have_lost_sector(data + at, size - at) ? none : found;
}

// File i lies between offsets i and i + 1. A height of 0 is no answer.
EXPORT void jpeg_sizes(const uint8_t *files, const int64_t *offsets, int count, bool exif,
                       Size *sizes) {
    for (int i = 0; i < count; i++)
        sizes[i] = size_of(files + offsets[i], offsets[i + 1] - offsets[i], exif);
}
