// Builds the lookup tables. Most photographs bring codes of their own, so this runs for each.
#include "stages.h"

typedef uint32_t Entries __attribute__((vector_size(16), aligned(4), may_alias));

static size_t stored_size(const uint8_t *codes) {
    size_t size = 16;
    for (int i = 0; i < 16; i++) size += codes[i];
    return size;
}

INLINE uint32_t entry_of(int code_length, int symbol, bool is_dc) {
    uint32_t size = symbol & 15, advance = ((symbol >> 4) + 1) * ADVANCE;
    if (size > WIDEST_VALUE) return UNKNOWN_CODE + 1;  // which no 8-bit picture needs
    if (!is_dc && !size && symbol != 0xF0) advance = END_OF_BLOCK;
    return (code_length + size) | advance | code_length << CODE_LENGTH_SHIFT |
           ((1u << size) - 1) << VALUE_MASK_SHIFT;
}

INLINE void fill(uint32_t *at, uint32_t entry, int count) {
    for (; count >= 4; count -= 4, at += 4) *(Entries *)at = (Entries){0} + entry;
    while (count--) *at++ = entry;
}

// Codes are counted in 16-bit patterns, of which each takes the next so many.
static JpegStatus build(uint32_t *table, const uint8_t *codes, bool is_dc, int *long_entries) {
    enum { PATTERNS = 1 << 16, EACH_ENTRY = PATTERNS / SHORT_ENTRIES };
    const uint8_t *symbol = codes + 16;
    int used = 0, short_ones = 0;
    for (int length = 1; length <= 16; length++) {
        used += codes[length - 1] << (16 - length);
        if (length == INDEX_BITS) short_ones = used;
    }
    if (used >= PATTERNS) return JPEG_IRREGULAR;  // no code may be all ones
    *long_entries = used > short_ones ? PATTERNS - short_ones : 0;
    if (*long_entries > MOST_LONG_ENTRIES) return JPEG_UNSUPPORTED;
    fill(table + short_ones / EACH_ENTRY, *long_entries ? LONG_CODE : UNKNOWN_CODE + 1,
         (PATTERNS - short_ones) / EACH_ENTRY);
    if (*long_entries) fill(table + SHORT_ENTRIES, UNKNOWN_CODE + 1, PATTERNS - used);
    for (int length = 1, at = 0; length <= 16; length++)
        for (int i = 0, span = 1 << (16 - length); i < codes[length - 1]; i++, at += span) {
            if (is_dc && *symbol > 15) return JPEG_IRREGULAR;
            uint32_t entry = entry_of(length, *symbol++, is_dc);
            if (length <= INDEX_BITS)
                fill(table + at / EACH_ENTRY, entry, span / EACH_ENTRY);
            else
                fill(table + SHORT_ENTRIES + PATTERNS - at - span, entry, span);
        }
    return JPEG_OK;
}

JpegStatus huffman_build(Huffman *huffman, int number, const uint8_t *dc, const uint8_t *ac) {
    Tables *tables = &huffman->tables[number];
    if (huffman->is_built[number] && !memcmp(huffman->dc[number], dc, stored_size(dc)) &&
        !memcmp(huffman->ac[number], ac, stored_size(ac)))
        return JPEG_OK;
    huffman->is_built[number] = false;
    int long_entries;
    JpegStatus status = build(tables->dc, dc, true, &long_entries);
    if (status == JPEG_OK) status = build(tables->ac, ac, false, &long_entries);
    if (status != JPEG_OK) return status;
    lanes()->pair_symbols(tables);
    for (int i = SHORT_ENTRIES; i < SHORT_ENTRIES + long_entries; i++)
        tables->pairs[i] = tables->ac[i] & 0xFFFF;
    memcpy(huffman->dc[number], dc, stored_size(dc));
    memcpy(huffman->ac[number], ac, stored_size(ac));
    huffman->is_built[number] = true;
    return JPEG_OK;
}
