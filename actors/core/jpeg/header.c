// Reads the segments before the scan. Whatever libjpeg-turbo would warn of is declined.
#include "stages.h"

enum {
    SOF0 = 0xC0,
    SOF1 = 0xC1,
    DHT = 0xC4,
    SOS = 0xDA,
    DQT = 0xDB,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP2 = 0xE2,
    APP14 = 0xEE,
    APP15 = 0xEF,
    COM = 0xFE,
};
// The largest file's bits can be counted in 31 bits.
enum { LONGEST_SIDE = 65500, MOST_PIXELS = 200000000, LARGEST_FILE = 255 << 20 };

const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

typedef struct {
    const uint8_t *at;
    int size;
} Segment;

// What matters only until the scan's own header.
typedef struct {
    const uint8_t *components;  // id, sampling factors and quantiser of each
    bool has_quantiser[TABLE_IDS], is_jfif, is_adobe_rgb;
    int profile_parts, profile_parts_seen;
} Seen;

static int two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

static JpegStatus read_frame(Header *header, Seen *seen, Segment s) {
    if (seen->components || s.size < 9 || s.size != 6 + 3 * s.at[5]) return JPEG_IRREGULAR;
    int height = header->height = two_bytes(s.at + 1), width = header->width = two_bytes(s.at + 3);
    if (!height || !width || MAX(height, width) > LONGEST_SIDE) return JPEG_IRREGULAR;
    header->components = s.at[5];
    if (s.at[0] != 8 || (int64_t)height * width > MOST_PIXELS) return JPEG_UNSUPPORTED;
    seen->components = s.at + 6;
    int wide = s.at[7] >> 4, tall = s.at[7] & 15;
    if (wide < 1 || wide > 4 || tall < 1 || tall > 4) return JPEG_IRREGULAR;
    if (header->components == 1) {
        wide = tall = 1;
    } else {
        if (header->components != 3 || s.at[10] != 0x11 || s.at[13] != 0x11)
            return JPEG_UNSUPPORTED;
        if (wide * tall + 2 > MAX_UNIT_BLOCKS) return JPEG_IRREGULAR;
    }
    header->wide = wide;
    header->tall = tall;
    header->units_across = (width - 1) / (8 * wide) + 1;
    header->units_down = (height - 1) / (8 * tall) + 1;
    return JPEG_OK;
}

static JpegStatus read_huffman_tables(Header *header, Segment s) {
    while (s.size > 0) {
        if (s.size < 17 || (s.at[0] & ~0x13)) return JPEG_IRREGULAR;
        int symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += s.at[length];
        if (symbols > 256 || 17 + symbols > s.size) return JPEG_IRREGULAR;
        (s.at[0] & 0x10 ? header->ac_codes : header->dc_codes)[s.at[0] & 3] = s.at + 1;
        s = (Segment){s.at + 17 + symbols, s.size - 17 - symbols};
    }
    return JPEG_OK;
}

static JpegStatus read_quantisers(Header *header, Seen *seen, Segment s) {
    while (s.size > 0) {
        int id = s.at[0] & 15, is_wide = s.at[0] >> 4, size = is_wide ? 129 : 65;
        if ((s.at[0] & ~0x13) || size > s.size) return JPEG_IRREGULAR;
        for (int k = 0; k < 64; k++) {
            int step = is_wide ? two_bytes(s.at + 1 + 2 * k) : s.at[1 + k];
            if (step > LARGEST_STEP) return JPEG_UNSUPPORTED;
            header->quantisers[id][ZIGZAG[k]] = step;
        }
        seen->has_quantiser[id] = true;
        s = (Segment){s.at + size, s.size - size};
    }
    return JPEG_OK;
}

static JpegStatus read_metadata(Seen *seen, int marker, Segment s) {
    if (marker == APP0 && s.size >= 14 && !memcmp(s.at, "JFIF", 5)) {
        if (s.at[5] != 1) return JPEG_IRREGULAR;
        seen->is_jfif = true;
    } else if (marker == APP14 && s.size >= 12 && !memcmp(s.at, "Adobe", 5)) {
        if (s.at[11] > 1) return JPEG_UNSUPPORTED;
        seen->is_adobe_rgb = s.at[11] == 0;
    } else if (marker == APP2 && s.size >= 14 && !memcmp(s.at, "ICC_PROFILE", 12)) {
        if (!seen->profile_parts_seen) seen->profile_parts = s.at[13];
        if (s.size == 14 || s.at[12] != ++seen->profile_parts_seen) return JPEG_IRREGULAR;
        if (s.at[13] != seen->profile_parts) return JPEG_IRREGULAR;
    }
    return JPEG_OK;
}

static JpegStatus read_scan_header(Header *header, const Seen *seen, Segment s) {
    const uint8_t *frame = seen->components;
    if (!frame || seen->profile_parts != seen->profile_parts_seen) return JPEG_IRREGULAR;
    int count = header->components;
    if (s.size != 4 + 2 * count || s.at[0] != count) return JPEG_UNSUPPORTED;
    if (memcmp(s.at + 1 + 2 * count, "\0\x3F\0", 3)) return JPEG_IRREGULAR;  // all coefficients
    if (count == 3) {
        bool is_named_rgb = frame[0] == 'R' && frame[3] == 'G' && frame[6] == 'B';
        if (!seen->is_jfif && (seen->is_adobe_rgb || is_named_rgb)) return JPEG_UNSUPPORTED;
        if (frame[0] == frame[3] || frame[0] == frame[6] || frame[3] == frame[6])
            return JPEG_IRREGULAR;
    }
    for (int c = 0; c < count; c++) {
        int id = s.at[1 + 2 * c], tables = s.at[2 + 2 * c], quantiser = frame[3 * c + 2];
        if (id != frame[3 * c] || (tables & ~0x33)) return JPEG_IRREGULAR;
        if (quantiser >= TABLE_IDS || !seen->has_quantiser[quantiser]) return JPEG_IRREGULAR;
        int dc = tables >> 4, ac = tables & 15;
        if (!header->dc_codes[dc] || !header->ac_codes[ac]) return JPEG_UNSUPPORTED;  // Motion JPEG
        header->component[c] = (Component){dc, ac, header->quantisers[quantiser]};
    }
    header->scan = s.at + s.size;
    return JPEG_OK;
}

static JpegStatus read_segment(Header *header, Seen *seen, int marker, Segment s) {
    switch (marker) {
    case SOF0:
    case SOF1: return read_frame(header, seen, s);
    case DHT: return read_huffman_tables(header, s);
    case DQT: return read_quantisers(header, seen, s);
    case SOS: return read_scan_header(header, seen, s);
    case APP0 ... APP15:
    case COM: return read_metadata(seen, marker, s);
    case DRI:
        if (s.size != 2) return JPEG_IRREGULAR;
        header->restart_interval = two_bytes(s.at);
        return JPEG_OK;
    default: return JPEG_UNSUPPORTED;
    }
}

JpegStatus header_read(Header *header, const uint8_t *data, size_t size) {
    if (size < 2 || two_bytes(data) != 0xFFD8 || size > LARGEST_FILE) return JPEG_UNSUPPORTED;
    *header = (Header){0};
    Seen seen = {0};
    for (size_t at = 2; !header->scan;) {
        if (size - at < 4 || data[at] != 0xFF) return JPEG_IRREGULAR;
        size_t length = two_bytes(data + at + 2);
        if (length < 2 || length > size - at - 2) return JPEG_IRREGULAR;
        Segment segment = {data + at + 4, length - 2};
        JpegStatus status = read_segment(header, &seen, data[at + 1], segment);
        if (status != JPEG_OK) return status;
        at += 2 + length;
    }
    return JPEG_OK;
}
