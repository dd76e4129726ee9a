// Huffman decoding. Each lookup waits for the one before, so the time goes by their number and
// by the one branch that ends a block. Everything else here is kept off that chain.
#include "stages.h"

static struct {
    // Where coefficient k lies in its pair of blocks. Any k past the end lands on the DC
    // coefficient, which is stored last.
    uint8_t place[64 + NOT_IN_TABLE];
    int16_t value[2 << WIDEST_QUICK_VALUE];  // signed_value(bits, mask) at bits + mask
} lookup;

__attribute__((constructor)) static void fill_lookup(void) {
    for (int k = 0; k < 64; k++) lookup.place[k] = ZIGZAG[k] / 8 * PAIR_ROW + ZIGZAG[k] % 8;
    for (int mask = 1; mask < 1 << WIDEST_QUICK_VALUE; mask = 2 * mask + 1)
        for (int bits = 0; bits <= mask; bits++)
            lookup.value[bits + mask] = signed_value(bits, mask);
}

// Hides from the compiler where a value came from.
#define OPAQUE(value) __asm__("" : "+r"(value))

// Leaves at least 56 bits.
INLINE void refill(Bits *b) {
    b->bits |= big_endian_word(b->next) >> b->count;
    b->next += (b->count ^ 63) >> 3;
    b->count |= 56;
}

INLINE size_t peek(const Bits *b, size_t count) { return b->bits >> (-count & 63); }

INLINE void drop(Bits *b, size_t count) {
    b->bits <<= count;
    b->count -= count;
}

INLINE int take_value(Bits *b, int length, int size) {
    int mask = (1 << size) - 1, bits = peek(b, length) & mask;
    drop(b, length);
    return signed_value(bits, mask);
}

INLINE void go_back(Bits *b, size_t count) {
    size_t behind = b->count + count;
    *b = (Bits){.next = b->next - (behind + 7) / 8};
    refill(b);
    drop(b, -behind & 7);
}

// Takes the step at `index`. False if it is the block's last, or not in the table.
INLINE bool step(Bits *b, const AcTable *table, size_t index, size_t *k, int16_t *block) {
    size_t length = table->length[index], last = *k + table->advance[index];
    if (block) {
        size_t mask = table->last_mask[index];
        block[lookup.place[*k + table->first_advance[index]]] = (int8_t)table->first_value[index];
        block[lookup.place[last]] = lookup.value[(peek(b, length) & mask) + mask];
    }
    drop(b, length);
    *k = last;
    OPAQUE(b->bits);
    return LIKELY(last < 63);
}

// Needs and leaves 16 bits. Each index is taken before the refill, so as not to wait for it.
INLINE bool read_ac(Bits *b, const AcTable *table, int16_t *block) {
    size_t k = 0, index;
    do {
        for (;;) {
            index = peek(b, AC_BITS);
            refill(b);
            if (!step(b, table, index, &k, block)) break;
            index = peek(b, AC_BITS);
            if (!step(b, table, index, &k, block)) break;
        }
        OPAQUE(index);  // else the loop keeps all that it has loaded, and runs out of registers
        OPAQUE(k);
        if (LIKELY(k < NOT_IN_TABLE)) {
            size_t first = k - table->advance[index] + table->first_advance[index];
            if (LIKELY(first - 63 >= END_OF_BLOCK - 63)) break;
            // A block whose last coefficient is set has no end code, so a second symbol is void.
            go_back(b, table->length[index] - table->first_length[index]);
            k = first;
            break;
        }
        k -= NOT_IN_TABLE;
        refill(b);
        int symbol, length = search_code(&table->codes, peek(b, 16), &symbol);
        if (!length) return false;
        int size = symbol & 15, value = take_value(b, length + size, size);
        k += ac_advance(symbol);
        if (block) block[lookup.place[k]] = value;
    } while (k < 63);
    // Kept, a run of zeros past the end would need libjpeg's way of bending it.
    return !block || k - 64 >= END_OF_BLOCK - 64;
}

INLINE bool read_block(Bits *b, const UnitBlock *kind, uint16_t *last_dc, int16_t *block) {
    size_t index = peek(b, DC_BITS);
    refill(b);
    int length = kind->dc->length[index], size = kind->dc->size[index];
    if (UNLIKELY(!length)) {
        if (!(length = search_code(&kind->dc->codes, peek(b, 16), &size))) return false;
        length += size;
    }
    last_dc[kind->component] += take_value(b, length, size);
    if (!read_ac(b, kind->ac, block)) return false;
    if (block) block[0] = (int16_t)last_dc[kind->component];
    return true;
}

void entropy_seek(Entropy *e, int interval) {
    e->interval = interval;
    e->left_in_interval = MIN(e->restart_interval, e->units - interval * e->restart_interval);
    e->bits = (Bits){.next = e->scan.bytes + e->scan.starts[interval]};
    refill(&e->bits);
    memset(e->last_dc, 0, sizeof e->last_dc);
}

INLINE bool read_units(Entropy *e, int count, bool is_kept) {
    Bits b = e->bits;
    for (int unit = 0; unit < count; unit++) {
        if (!e->left_in_interval) {
            entropy_seek(e, e->interval + 1);
            b = e->bits;
        }
        for (const UnitBlock *kind = e->block; kind < e->block + e->blocks; kind++) {
            size_t column = unit * kind->wide + kind->column;
            int16_t *block = is_kept ? kind->line + column / 2 * PAIR + column % 2 * 8 : NULL;
            if (is_kept && !block) __builtin_unreachable();
            if (!read_block(&b, kind, e->last_dc, block)) return false;
        }
        // An interval's units end within its last byte.
        int64_t bits_left = 8 * (e->scan.bytes + e->scan.starts[e->interval + 1] - b.next);
        bits_left += b.count;
        if (bits_left < 0 || (!--e->left_in_interval && bits_left >= 8)) return false;
    }
    e->bits = b;
    return true;
}

#if HAVE_AVX2  // for BMI2's shifts
AVX2 static bool skip_avx2(Entropy *e, int count) { return read_units(e, count, false); }
AVX2 static bool decode_avx2(Entropy *e, int count) { return read_units(e, count, true); }
#endif

static bool skip(Entropy *e, int count) {
#if HAVE_AVX2
    if (cpu_has_avx2()) return skip_avx2(e, count);
#endif
    return read_units(e, count, false);
}

bool entropy_go_to(Entropy *e, int unit) {
    if (unit / e->restart_interval > e->interval) entropy_seek(e, unit / e->restart_interval);
    int end = MIN((e->interval + 1) * e->restart_interval, e->units);
    return skip(e, unit - (end - e->left_in_interval));
}

bool entropy_decode(Entropy *e, int count) {
#if HAVE_AVX2
    if (cpu_has_avx2()) return decode_avx2(e, count);
#endif
    return read_units(e, count, true);
}
