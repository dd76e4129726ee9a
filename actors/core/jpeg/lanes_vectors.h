// Huffman decoding in which each 32-bit lane of a vector reads at a place of its own.
// lanes.c includes this once for each width, after it has defined the names that are used here.
//
// Lanes work in turns. A turn loads the next 57 bits of each lane and takes a few steps, each of
// which is one lookup. A lane rests for the remainder of the turn once its block has ended, its
// bits run low, or it meets a long code. So nothing branches on the data. A lookup waits for the
// one before it, and several vectors are in flight to fill that time.

#define EACH(v, count) _Pragma("GCC unroll 8") for (int v = 0; v < (count); v++)
#define ALL(value) ((Vector){0} + (uint32_t)(value))

typedef struct {
    Vector bit;        // at the start of the turn
    Vector high, low;  // the next 64 bits
    Vector state;      // the sum of entries: bits read in this turn, and coefficients in this block
    Vector table;      // as an offset from the first
    Vector entry;      // the last one
} NAMED(Reader);
#define Reader NAMED(Reader)

// Only here can a lane take the long code that it met in the turn before.
// The count of bits starts so high that it reaches 64 when fewer than `needed` are left.
TARGET INLINE void NAMED(first_lookup)(Reader *r, const Entropy *e, Vector table, int needed) {
    NAMED(load_bits)(e->scan.bytes, r->bit, &r->high, &r->low);
    Vector index = NAMED(choose)(NAMED(has_none)(r->state, LONG_CODE), r->high >> (32 - INDEX_BITS),
                                 SHORT_ENTRIES + (~r->high >> 16));
    r->entry = NAMED(gather)((const uint32_t *)e->tables, table + index);
    r->state = (r->state & 63 * ADVANCE) + (6 + needed) + r->entry;
}

// Returns the lanes that took the step.
TARGET INLINE Mask NAMED(next_lookup)(Reader *r, const Entropy *e) {
    Mask is_active = NAMED(has_none)(r->state, BLOCK_ENDED | LONG_CODE | 64);
    NAMED(drop_bits)(&r->high, &r->low, r->entry);
    Vector index = r->table + (r->high >> (32 - INDEX_BITS));
    r->entry = NAMED(gather_where)(is_active, (const uint32_t *)e->tables, index, r->entry);
    r->state = NAMED(add_where)(is_active, r->state, r->entry);
    return is_active;
}

TARGET INLINE void NAMED(end_turn)(Reader *r, int needed) {
    r->bit += (r->state & (LONG_CODE - 1)) - (6 + needed);
}

TARGET static void NAMED(pair_symbols)(Tables *t) {
    Vector index;
    for (int i = 0; i < WIDTH; i++) index[i] = i;
    for (int at = 0; at < SHORT_ENTRIES; at += WIDTH, index += WIDTH) {
        Vector first = NAMED(load)(t->ac + at), length = first & LENGTH;
        Vector second = NAMED(gather)(t->ac, index << length & (SHORT_ENTRIES - 1));
        // Entries for long and unknown codes have a code length of 0.
        Vector code_length = ((second >> CODE_LENGTH_SHIFT) - 1) & LENGTH;
        Vector is_paired = (Vector)(length + code_length < INDEX_BITS) &
                           (Vector)((first & (BLOCK_ENDED | LONG_CODE)) == 0);
        second &= is_paired & 0xFFFF;
        NAMED(store)(t->pairs + at, (first & 0xFFFF) + second + (second << 16));
    }
}

TARGET static int NAMED(walk)(const Entropy *entropy, const Legs *legs, Log log) {
    const Entropy own = *entropy, *e = &own;  // which no store can change
    uint32_t unit = 1, beyond = 8 * e->scan.starts[e->scan.intervals] + 1;
    for (int i = e->cycle; i--;) unit = unit << 2 | e->tables_of[i];
    Reader readers[WALKERS];
    Vector ahead[WALKERS];  // the tables' numbers for the rest of the unit, below a 1
    EACH(v, WALKERS) {
        readers[v] = (Reader){.bit = NAMED(load)(legs->start + v * WIDTH)};
        ahead[v] = ALL(unit);
    }
    for (int turn = 0; turn < MOST_TURNS; turn++) {
        if (turn % 4 == 0) {
            int busy = 0;
            EACH(v, WALKERS) {
                Vector left = readers[v].bit - NAMED(load)(legs->stop + v * WIDTH);
                busy += WIDTH - NAMED(count)(NAMED(has_none)(left, 1u << 31));
            }
            if (busy <= FEW_LANES) return turn;
        }
        EACH(v, WALKERS) {
            Reader *r = &readers[v];
            Vector dc = (ahead[v] & 3) * TABLES;
            r->table = dc + offsetof(Tables, pairs) / sizeof(uint32_t);
            Mask is_new = NAMED(has_none)(r->state, 63 * ADVANCE);
            NAMED(first_lookup)(r, e, NAMED(choose)(is_new, dc, r->table), INDEX_BITS);
        }
        EACH(step, WALKING_STEPS - 1)
            EACH(v, WALKERS) NAMED(next_lookup)(&readers[v], e);
        EACH(v, WALKERS) {
            Reader *r = &readers[v];
            // A block whose last coefficient is set has no end code, so a second symbol is void.
            Vector single = r->state - (r->entry >> 16);
            r->state = NAMED(choose)(NAMED(has_none)(single, BLOCK_ENDED), r->state, single);
            NAMED(end_turn)(r, INDEX_BITS);
            r->bit = NAMED(least)(r->bit, ALL(beyond));
            Mask goes_on = NAMED(has_none)(r->state, BLOCK_ENDED);
            Vector is_unknown = r->state << 16 & r->state << 17 & AFTER_UNKNOWN_CODE;
            NAMED(store)(&log[v * WIDTH / LOG_WIDTH][turn][v * WIDTH % LOG_WIDTH],
                         NAMED(choose)(goes_on, ALL(0), r->bit | is_unknown));
            r->state = NAMED(choose)(goes_on, r->state, ALL(0));
            Vector next = NAMED(choose)(NAMED(has_none)(ahead[v], ~7u), ALL(unit), ahead[v] >> 2);
            ahead[v] = NAMED(choose)(goes_on, ahead[v], next);
        }
    }
    return MOST_TURNS;
}

// The signed value at the end of a symbol.
TARGET INLINE Vector NAMED(value)(Vector high, Vector entry, Vector mask) {
    Vector bits = NAMED(last_bits)(high, entry) & mask;
    return NAMED(add_where)(NAMED(has_none)(mask - bits - bits, 1u << 31), bits, -mask);
}

TARGET static void NAMED(read_dc)(const Entropy *entropy, int first, int count, uint32_t *changes,
                                  uint32_t *bits) {
    const Entropy own = *entropy, *e = &own;
    const uint32_t *tables = (const uint32_t *)e->tables;
    Vector last = ALL(e->starts[first + count - 1]), high, low;
    for (int at = 0, block = 0, stride = WIDTH % e->cycle; at < count; at += WIDTH) {
        Vector bit = NAMED(least)(NAMED(load)(e->starts + first + at), last);
        Vector table = NAMED(load)(e->tables_of + block) * TABLES;
        NAMED(load_bits)(e->scan.bytes, bit, &high, &low);
        Vector entry = NAMED(gather)(tables, table + (high >> (32 - INDEX_BITS)));
        Mask is_short = NAMED(has_none)(entry, LONG_CODE);
        if (UNLIKELY(NAMED(count)(is_short) < WIDTH))
            for (int i = 0; i < WIDTH; i++)
                entry[i] = entry_for(tables + table[i], (uint64_t)high[i] << 32);
        NAMED(store)(changes + at, NAMED(value)(high, entry, entry >> VALUE_MASK_SHIFT));
        NAMED(store)(bits + at, bit + (entry & LENGTH));
        block += stride - (block + stride >= e->cycle ? e->cycle : 0);
    }
}

// Notes the coefficient of the last step. A step without one gives a zero to the DC coefficient.
TARGET INLINE void NAMED(note)(const Reader *r, Vector mask, Vector block, Found *found, int v) {
    NAMED(store)(found->values + v * WIDTH, NAMED(value)(r->high, r->entry, mask));
    Vector place = block + NAMED(place)(r->state);
    NAMED(store)(found->places + v * WIDTH, NAMED(choose)(NAMED(has_none)(mask, 1), block, place));
}

TARGET INLINE void NAMED(put)(const Found *found, int16_t *coefficients) {
    __asm__("" : "+r"(found) : : "memory");  // loads are quicker than taking vectors apart
#pragma GCC unroll 64
    for (int i = 0; i < DECODERS * WIDTH; i++)
        coefficients[found->places[i]] = (int16_t)found->values[i];
}

// A lane that has ended its block takes the next from the queue.
TARGET static bool NAMED(decode)(const Entropy *entropy, const Queue *queue) {
    enum { NEEDED = INDEX_BITS + WIDEST_VALUE };
    const Entropy own = *entropy, *e = &own;
    const Queue q = *queue;
    // Lanes without work decode the first block again, into the spare one.
    uint32_t idle = 4 * q.spare + q.places[0] % 4;
    for (int i = q.count; i < q.count + WIDTH; i++) q.bits[i] = q.bits[0], q.places[i] = idle;
    Reader readers[DECODERS];
    Vector places[DECODERS], overrun = {0};
    Found found[2] = {0};  // each step's coefficients are stored while the next one waits
    EACH(v, DECODERS) readers[v] = (Reader){.state = ALL(END_OF_BLOCK)}, places[v] = ALL(0);
    EACH(v, DECODERS) NAMED(store)(found[1].places + v * WIDTH, ALL(q.spare));
    for (int next = 0;;) {
        Vector busy = {0};
        EACH(v, DECODERS) {
            Reader *r = &readers[v];
            Mask goes_on = NAMED(has_none)(r->state, BLOCK_ENDED);
            r->bit = NAMED(take_unless)(goes_on, r->bit, q.bits + next);
            places[v] = NAMED(take_unless)(goes_on, places[v], q.places + next);
            next = MIN(next + WIDTH - NAMED(count)(goes_on), q.count);
            r->state = NAMED(choose)(goes_on, r->state, ALL(ADVANCE));
            r->table = (places[v] & 3) * TABLES + offsetof(Tables, ac) / sizeof(uint32_t);
            NAMED(first_lookup)(r, e, r->table, NEEDED);
            NAMED(note)(r, r->entry >> VALUE_MASK_SHIFT, places[v] >> 2, &found[0], v);
            busy |= places[v] ^ idle;
        }
        NAMED(put)(&found[1], q.coefficients);
        if (next == q.count && NAMED(count)(NAMED(has_none)(busy, ~0u)) == WIDTH) break;
        EACH(step, DECODING_STEPS - 1) {
            EACH(v, DECODERS) {
                Reader *r = &readers[v];
                Mask is_active = NAMED(next_lookup)(r, e);
                Vector mask = NAMED(choose)(is_active, r->entry >> VALUE_MASK_SHIFT, ALL(0));
                NAMED(note)(r, mask, places[v] >> 2, &found[~step & 1], v);
            }
            NAMED(put)(&found[step & 1], q.coefficients);
        }
        EACH(v, DECODERS) {
            NAMED(end_turn)(&readers[v], NEEDED);
            // A run of zeros past the block's end would need libjpeg's way of bending it.
            Mask is_past = NAMED(has_none)(readers[v].state - 65 * ADVANCE, 0xF0 * ADVANCE);
            overrun = NAMED(choose)(is_past, ALL(1), overrun);
        }
    }
    return NAMED(count)(NAMED(has_none)(overrun, 1)) == WIDTH;
}

static const Lanes NAMED(LANES) = {
    WALKERS * WIDTH, NAMED(pair_symbols), NAMED(walk),
    NAMED(collect),  NAMED(read_dc),      NAMED(decode),
};

#undef Reader
#undef TARGET
#undef NAMED
#undef Vector
#undef Mask
#undef WIDTH
#undef WALKERS
#undef DECODERS
#undef FEW_LANES
