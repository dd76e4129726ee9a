// Builds the lookup tables. Most photographs bring codes of their own, so this runs for each.
#include "stages.h"

typedef uint8_t Bytes __attribute__((vector_size(TABLE_SLACK), aligned(1), may_alias));
#define BYTES(at) (*(Bytes *)(at))

// An AC symbol, as the tables hold it. Its length is 0 where they cannot.
typedef struct {
    uint8_t length, advance, mask;
} Symbol;

// The symbol whose code lies within n bits, at 2^n plus those bits. All zero if there is none.
typedef struct {
    AcColumn length, advance, mask;
} Seconds;

static size_t stored_size(const uint8_t *counts) {
    size_t size = 16;
    for (int i = 0; i < 16; i++) size += counts[i];
    return size;
}

static bool is_same(const Codes *codes, const uint8_t *stored) {
    return codes->is_built && !memcmp(codes->counts_and_symbols, stored, stored_size(stored));
}

static bool assign_codes(Codes *codes, const uint8_t *stored) {
    codes->is_built = false;
    memcpy(codes->counts_and_symbols, stored, stored_size(stored));
    for (int length = 1, code = 0, symbol = 16; length <= 16; length++, code *= 2) {
        codes->offset[length] = symbol - code;
        code += stored[length - 1];
        symbol += stored[length - 1];
        if (code >= 1 << length) return false;  // no code may be all ones
        codes->limit[length] = code << (16 - length);
    }
    return true;
}

bool dc_table_build(DcTable *table, const uint8_t *stored) {
    if (is_same(&table->codes, stored)) return true;
    if (!assign_codes(&table->codes, stored)) return false;
    const uint8_t *size = stored + 16;
    memset(table->length, 0, sizeof table->length);
    for (int length = 1, at = 0; length <= 16; length++) {
        for (int i = 0; i < stored[length - 1]; i++, size++) {
            if (*size > 15) return false;
            if (length > DC_BITS) continue;
            int span = 1 << (DC_BITS - length);
            memset(table->length + at, length + *size, span);
            memset(table->size + at, *size, span);
            at += span;
        }
    }
    return table->codes.is_built = true;
}

INLINE Symbol describe(int code_length, int symbol) {
    int size = symbol & 15;
    if (size > WIDEST_QUICK_VALUE) return (Symbol){0, NOT_IN_TABLE, 0};
    return (Symbol){code_length + size, ac_advance(symbol), (1 << size) - 1};
}

// Like all filling here, it runs on to the end of a vector, which the next call overwrites.
INLINE void fill(uint8_t *at, uint8_t value, int count) {
    for (int i = 0; i < count; i += TABLE_SLACK) BYTES(at + i) = (Bytes){0} + value;
}

static void list_seconds(Seconds *seconds, const uint8_t *stored) {
    for (int bits = 0; bits < AC_BITS; bits++) {
        const uint8_t *symbol = stored + 16;
        int at = 1 << bits;
        for (int length = 1; length <= bits; length++) {
            for (int i = 0, span = 1 << (bits - length); i < stored[length - 1]; i++, at += span) {
                Symbol second = describe(length, *symbol++);
                fill(seconds->length + at, second.length, span);
                fill(seconds->advance + at, second.length ? second.advance : 0, span);
                fill(seconds->mask + at, second.mask, span);
            }
        }
        fill(seconds->length + at, 0, (2 << bits) - at);
        fill(seconds->advance + at, 0, (2 << bits) - at);
        fill(seconds->mask + at, 0, (2 << bits) - at);
    }
}

INLINE void add_single(AcTable *table, int at, int span, Symbol only) {
    fill(table->length + at, only.length, span);
    fill(table->advance + at, only.advance, span);
    fill(table->last_mask + at, only.mask, span);
}

// Each value of the first symbol, followed by whatever fits in the bits that it leaves.
INLINE void add_pairs(AcTable *table, int at, Symbol first, const Seconds *seconds) {
    int span = 1 << (AC_BITS - first.length);
    for (int bits = 0; bits <= first.mask; bits++, at += span) {
        fill(table->first_value + at, signed_value(bits, first.mask), span);
        for (int i = 0; i < span; i += TABLE_SLACK) {
            Bytes length = BYTES(seconds->length + span + i), is_alone = (Bytes)(length == 0);
            BYTES(table->length + at + i) = length + first.length;
            BYTES(table->advance + at + i) = BYTES(seconds->advance + span + i) + first.advance;
            BYTES(table->last_mask + at + i) =
                BYTES(seconds->mask + span + i) | (is_alone & first.mask);
        }
    }
}

bool ac_table_build(AcTable *table, const uint8_t *stored) {
    if (is_same(&table->codes, stored)) return true;
    if (!assign_codes(&table->codes, stored)) return false;
    Seconds seconds;
    list_seconds(&seconds, stored);
    const uint8_t *symbol = stored + 16;
    int at = 0;
    for (int length = 1; length <= AC_BITS; length++) {
        for (int i = 0, span = 1 << (AC_BITS - length); i < stored[length - 1]; i++, at += span) {
            Symbol first = describe(length, *symbol++);
            fill(table->first_length + at, first.length, span);
            fill(table->first_advance + at, first.advance, span);
            if (first.advance < END_OF_BLOCK && first.length < AC_BITS - 1 &&
                first.mask <= INT8_MAX)
                add_pairs(table, at, first, &seconds);
            else
                add_single(table, at, span, first);
        }
    }
    fill(table->first_length + at, 0, (1 << AC_BITS) - at);
    fill(table->first_advance + at, NOT_IN_TABLE, (1 << AC_BITS) - at);
    add_single(table, at, (1 << AC_BITS) - at, (Symbol){0, NOT_IN_TABLE, 0});
    return table->codes.is_built = true;
}
