// What the stages of the crop decoder hand to each other, in the order in which they run.
// A unit is JPEG's minimum coded unit: the 8x8 blocks of all components that cover one place.
#pragma once

#include <string.h>

#include "jpeg.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE uint8_t to_byte(int16_t value) { return MIN(MAX(value, 0), 255); }

enum { MAX_COMPONENTS = 3, MAX_UNIT_BLOCKS = 10, TABLE_IDS = 4 };

// ---- header.c: the segments before the scan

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
    const uint8_t *dc_codes[TABLE_IDS], *ac_codes[TABLE_IDS];  // within the file
    const uint8_t *scan;
} Header;

extern const uint8_t ZIGZAG[64];

JpegStatus header_read(Header *header, const uint8_t *data, size_t size);

// ---- scan.c: the scan's bits, without stuffed bytes and markers

// A reader is checked after each block, and reads no further than this past the end.
enum { SCAN_PADDING = 64 * 4 + 64 };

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

// The 57 or more bits from this one on, with the first on top.
INLINE uint64_t bits_at(const uint8_t *bytes, uint32_t bit) {
    return big_endian_word(bytes + bit / 8) << bit % 8;
}

// ---- huffman.c: tables that are indexed by the next bits

// An entry describes one symbol. Its lowest byte is the length in bits of the code and its value,
// and the next byte is its advance: the number of coefficients that it stands for. A reader adds
// entries to its state, and so counts both at once.
enum {
    INDEX_BITS = 11,
    WIDEST_VALUE = 11,  // bits
    SHORT_ENTRIES = 1 << INDEX_BITS,
    // Longer codes are the last of all 16-bit patterns. Their entries follow, from the last back.
    MOST_LONG_ENTRIES = 4096,
    ENTRIES = SHORT_ENTRIES + MOST_LONG_ENTRIES,

    LENGTH = 31,
    LONG_CODE = 128,  // the entry that stands for one, among the short entries
    ADVANCE = 256,    // by one coefficient
    END_OF_BLOCK = 96 * ADVANCE,
    UNKNOWN_CODE = 192 * ADVANCE,
    BLOCK_ENDED = 192 * ADVANCE,  // a state has one of these bits after 64 coefficients
    CODE_LENGTH_SHIFT = 16,
    VALUE_MASK_SHIFT = 32 - WIDEST_VALUE,
};

typedef struct {
    uint32_t dc[ENTRIES], ac[ENTRIES];
    // For walking, an entry also counts a second AC symbol whose code lies within the index. The
    // upper half then holds that symbol's own length and advance.
    uint32_t pairs[ENTRIES];
} Tables;

// As in the file: 16 counts of codes by length, then their symbols.
typedef uint8_t Codes[16 + 256];

typedef struct {
    Tables tables[MAX_COMPONENTS];
    Codes dc[MAX_COMPONENTS], ac[MAX_COMPONENTS];  // that they were built from
    bool is_built[MAX_COMPONENTS];
} Huffman;

// Builds the tables with this number, unless they have these codes already.
JpegStatus huffman_build(Huffman *huffman, int number, const uint8_t *dc, const uint8_t *ac);

INLINE uint32_t entry_for(const uint32_t *table, uint64_t bits) {
    uint32_t entry = table[bits >> (64 - INDEX_BITS)];
    return LIKELY(entry != LONG_CODE) ? entry : table[SHORT_ENTRIES + (~bits >> 48)];
}

// ---- lanes.c: Huffman decoding at many places of a scan at once

enum { MOST_LANES = 64, LOG_WIDTH = 16, MOST_TURNS = 2048 };
#define AFTER_UNKNOWN_CODE 0x80000000u

// What all readers of one scan share. Blocks are numbered in the order of the scan.
typedef struct {
    Scan scan;
    const Tables *tables;
    int unit_blocks, blocks, interval_blocks;
    // The number of each block's tables, which repeat after `cycle` blocks.
    uint32_t tables_of[MAX_UNIT_BLOCKS + LOG_WIDTH];
    int cycle;
    uint32_t *starts;  // the first bit of each block, as the walk finds them, and MOST_LANES more
} Entropy;

// Each lane walks from its `start`, as if a unit began there, to about its `stop`.
typedef struct {
    uint32_t start[MOST_LANES], stop[MOST_LANES];
} Legs;

// For each turn of each lane, the bit after a block that ended in it, or 0.
typedef uint32_t Log[MOST_LANES / LOG_WIDTH][MOST_TURNS][LOG_WIDTH];

// Blocks whose AC coefficients are wanted. Both arrays have room for MOST_LANES more.
typedef struct {
    uint32_t *bits;    // where they start
    uint32_t *places;  // 4 times the block's offset in `coefficients`, plus its tables' number
    int count;
    int16_t *coefficients;  // zeroed, and after them one spare pair of blocks at `spare`
    uint32_t spare;
} Queue;

typedef struct {
    int count;  // of the lanes that walk
    void (*pair_symbols)(Tables *tables);
    int (*walk)(const Entropy *entropy, const Legs *legs, Log log);  // returns its turns
    // Copies what one lane has logged, without the zeros. Returns their end, and writes beyond it.
    uint32_t *(*collect)(const uint32_t *log, int turns, uint32_t *out);
    // For whole units from the block `first`: how each DC coefficient differs from the one before,
    // and the bit that follows it. It writes up to MOST_LANES more of both.
    void (*read_dc)(const Entropy *entropy, int first, int count, uint32_t *changes,
                    uint32_t *bits);
    bool (*decode)(const Entropy *entropy, const Queue *queue);  // false if irregular
} Lanes;

const Lanes *lanes(void);  // the widest that this processor runs quickly

// ---- walk.c: where each block starts

typedef struct {
    int start, stop;
} Span;

// Walks these spans of restart intervals, which must ascend. False unless they are sound.
bool walk(const Entropy *entropy, const Span *intervals, int count, Log log);

// Two neighbouring blocks lie row by row side by side, so that a vector holds a row of each.
enum { PAIR_ROW = 16, PAIR = 8 * PAIR_ROW };

// ---- idct.c: coefficients to samples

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

// ---- upsample.c: chroma to full size

// Loops take so many samples at a time. Rows are padded by as many on both sides.
enum { RUN = 32 };

// Each makes output from `count` samples of the nearer and the farther chroma row.
// This one reads a sample to either side, and gives two for each.
void upsample_wide(const uint8_t *near, const uint8_t *far, bool is_tall, int count, uint8_t *out);
void upsample_tall(const uint8_t *near, const uint8_t *far, bool is_lower, int count, uint8_t *out);
void upsample_fourfold(const uint8_t *near, int count, uint8_t *out);

// ---- colour.c: YCbCr to RGB

void colour_convert(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int width,
                    uint8_t *rgb);
