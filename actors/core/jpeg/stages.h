// What the stages of the crop decoder hand to each other, in the order in which they run.
// A unit is JPEG's minimum coded unit: the 8x8 blocks of all components that cover one place.
#pragma once

#include <string.h>

#include "jpeg.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE uint8_t to_byte(int16_t value) { return MIN(MAX(value, 0), 255); }

enum { MAX_COMPONENTS = 3, MAX_UNIT_BLOCKS = 10, TABLE_IDS = 4 };

// ---- jpeg_header.c: the segments before the scan

typedef struct {
    int dc, ac;                 // ids of Huffman tables
    const uint16_t *quantiser;  // in rows
} Component;

typedef struct {
    int height, width, components;
    int tall, wide;  // luma blocks in a unit; each chroma component has one
    int units_down, units_across;
    int restart_interval;  // in units, or 0
    Component component[MAX_COMPONENTS];
    uint16_t quantisers[TABLE_IDS][64];
    // Within the file: 16 counts of codes by length, then their symbols.
    const uint8_t *dc_codes[TABLE_IDS], *ac_codes[TABLE_IDS];
    const uint8_t *scan;
} Header;

extern const uint8_t ZIGZAG[64];

JpegStatus header_read(Header *header, const uint8_t *data, size_t size);

// ---- jpeg_scan.c: the scan's bits, without stuffed bytes and markers

// The bit reader is checked after each unit, and reads no further than this past the end.
enum { SCAN_PADDING = MAX_UNIT_BLOCKS * 64 * 4 + 64 };

typedef struct {
    uint8_t *bytes;    // room for the file's scan and SCAN_PADDING
    uint32_t *starts;  // of each restart interval in `bytes`, then the end of the last
    int intervals;
} Scan;

JpegStatus scan_unstuff(const Scan *scan, const uint8_t *data, const uint8_t *end);

INLINE uint64_t big_endian_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

// ---- jpeg_huffman.c: tables that decode several bits at once

enum {
    DC_BITS = 9,
    AC_BITS = 11,            // with more, the tables no longer fit the first-level cache
    WIDEST_QUICK_VALUE = 8,  // bits
    // Advances that no run of zeros reaches, so one comparison finds them and the block's end.
    END_OF_BLOCK = 96,
    NOT_IN_TABLE = 255,
    TABLE_SLACK = 16,  // tables are filled a vector at a time
};

typedef struct {
    uint8_t counts_and_symbols[16 + 256];  // as in the file, to know the same table again
    bool is_built;
    // By code length: the first 16-bit pattern that needs a longer code, and where symbols are.
    int32_t limit[17], offset[17];
} Codes;

typedef struct {
    Codes codes;
    uint8_t length[1 << DC_BITS];  // of the code and its value, or 0 for a longer code
    uint8_t size[1 << DC_BITS];    // of the value
} DcTable;

// A step is the one or two symbols whose codes lie within the next AC_BITS bits. The last one's
// value may reach further. With only one, `first` describes it too.
typedef uint8_t AcColumn[(1 << AC_BITS) + 64];
typedef struct {
    AcColumn length, advance;  // in bits, and in coefficients
    AcColumn first_length, first_advance, first_value;
    AcColumn last_mask;  // picks the last value from the end of the step's bits
    Codes codes;
} AcTable;

// False if these are no Huffman codes. A table that is the same as before is kept.
bool dc_table_build(DcTable *table, const uint8_t *counts_and_symbols);
bool ac_table_build(AcTable *table, const uint8_t *counts_and_symbols);

// For what the tables lack. Returns the length of the code that starts these 16 bits, or 0.
INLINE int search_code(const Codes *codes, int pattern, int *symbol) {
    int length = 1;
    for (int shorter = 1; shorter <= 16; shorter++) length += pattern >= codes->limit[shorter];
    if (length > 16) return 0;
    *symbol = codes->counts_and_symbols[(pattern >> (16 - length)) + codes->offset[length]];
    return length;
}

// How many coefficients an AC symbol stands for.
INLINE int ac_advance(int symbol) {
    return symbol & 15 || symbol == 0xF0 ? (symbol >> 4) + 1 : END_OF_BLOCK;
}

// The value that `bits` stand for, of which `mask` has as many ones.
INLINE int signed_value(int bits, int mask) { return bits - (mask & -(2 * bits <= mask)); }

// ---- jpeg_entropy.c: bits to coefficients

// Two neighbouring blocks lie row by row side by side, so that a vector holds a row of each.
enum { PAIR_ROW = 16, PAIR = 8 * PAIR_ROW };

typedef struct {
    uint64_t bits;  // the next one on top
    uint64_t count;
    const uint8_t *next;
} Bits;

typedef struct {
    const DcTable *dc;
    const AcTable *ac;
    int component;
    int16_t *line;     // the zeroed row of blocks that it goes to
    int column, wide;  // its place in the unit, and how many the unit has in that row
} UnitBlock;

typedef struct {
    Scan scan;
    int units, restart_interval, blocks;
    UnitBlock block[MAX_UNIT_BLOCKS];
    Bits bits;
    int interval, left_in_interval;
    uint16_t last_dc[MAX_COMPONENTS];
} Entropy;

void entropy_seek(Entropy *entropy, int interval);
// Both are false at anything irregular. The first goes forward, and jumps over whole intervals.
bool entropy_go_to(Entropy *entropy, int unit);
bool entropy_decode(Entropy *entropy, int count);

// ---- jpeg_walk.c: the rest of the scan

// Whether all that was not decoded is sound too.
bool walk_rest(const Entropy *entropy);

// ---- jpeg_idct.c: coefficients to samples

typedef struct {
    uint16_t step[64];
    uint16_t cap[64];  // a coefficient of this size is too large by itself
} Quantiser;

enum { LARGEST_STEP = 4095 };

void quantiser_build(Quantiser *quantiser, const uint16_t *steps);
// Writes 8 rows of 16 samples for each pair, and zeroes the coefficients. False if they are so
// large that libjpeg-turbo would overflow.
bool idct_pairs(int16_t *coefficients, int pairs, const Quantiser *quantiser, uint8_t *samples,
                size_t stride);

// ---- jpeg_upsample.c: chroma to full size

// Loops take so many samples at a time. Rows are padded by as many on both sides.
enum { RUN = 32 };

// Each makes output from `count` samples of the nearer and the farther chroma row.
// This one reads a sample to either side, and gives two for each.
void upsample_wide(const uint8_t *near, const uint8_t *far, bool is_tall, int count, uint8_t *out);
void upsample_tall(const uint8_t *near, const uint8_t *far, bool is_lower, int count, uint8_t *out);
void upsample_fourfold(const uint8_t *near, int count, uint8_t *out);

// ---- jpeg_colour.c: YCbCr to RGB

void colour_convert(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int width,
                    uint8_t *rgb);
