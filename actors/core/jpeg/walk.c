// Reads a scan to its end only to learn whether it is sound. No coefficient is computed or stored.
//
// A walk is a chain of lookups, each of which waits for the one before. So the scan is cut into
// legs, and several lanes walk different legs in turns, with no branch at the end of a block.
// Restart intervals are such legs. Without them, a lane starts at any bit as if a block began
// there, and soon falls into step with the true walk, as Huffman codes do. Such a guess decides
// nothing: a leg counts only if it was walked from the very place where the one before it ended.
#include "stages.h"

enum {
    LANES = 6,
    LEAST_LEG_BITS = 2048,
    MOST_LEGS = 128,
    STEPS_IN_TURN = 3,  // as many as one load of 57 bits is enough for
    MOST_BITS_IN_TURN = STEPS_IN_TURN * (DC_BITS + 15),
    COLUMN = sizeof(AcColumn),
    // With more coefficients read, the first of two symbols may be the last of the block.
    MOST_READ_FOR_PAIRS = 63 - 16,
    // A state is STATES times a block's number in the unit, plus the coefficients read in it.
    // Adding a step's advance gives a node, which may lie past the block's end.
    STATES = 64 + NOT_IN_TABLE + 1,
    NODES = MAX_UNIT_BLOCKS * STATES,
};
static const int64_t UNKNOWN_CODE = 1 << 30;  // counts as more blocks than any image has

// What follows from each node.
typedef struct {
    const uint8_t *lengths[NODES];  // of the next step. The column of its advances comes after
    uint16_t state[NODES];
    uint8_t ends_block[NODES], is_stuck[NODES];
    struct {
        AcColumn length, advance;
    } dc[MAX_COMPONENTS];
    const UnitBlock *block;
    const uint8_t *bytes;
} Machine;

// With `bit` and `blocks` side by side, gcc joins them in a vector, which is four times slower.
typedef struct {
    int64_t bit;  // the next one
    uint32_t node;
    int64_t blocks;  // that have ended
} Place;

typedef struct {
    Place from, to;
} Leg;

typedef struct {
    Place from, at;
    int64_t stop;  // the leg ends with the first step that reaches this bit
    int leg;
} Lane;

static void set_node(Machine *m, int node, int block, int read) {
    const UnitBlock *kind = &m->block[block];
    const uint8_t *ac = read > MOST_READ_FOR_PAIRS ? kind->ac->first_length : kind->ac->length;
    m->lengths[node] = read ? ac : m->dc[kind->component].length;
    m->state[node] = block * STATES + read;
    m->ends_block[node] = node % STATES >= 64 && node % STATES < NOT_IN_TABLE;
    m->is_stuck[node] = node % STATES >= NOT_IN_TABLE;
}

static void build(Machine *m, const Entropy *e) {
    m->block = e->block;
    m->bytes = e->scan.bytes;
    for (int c = 0, block = 0; block < e->blocks; block++) {
        if (e->block[block].component != c) continue;
        const uint8_t *restrict lengths = e->block[block].dc->length;
        uint32_t wide[1 << DC_BITS];
        _Static_assert(sizeof wide == 1 << AC_BITS, "each length is repeated four times");
        for (int i = 0; i < 1 << DC_BITS; i++) wide[i] = lengths[i] * 0x01010101u;
        memcpy(m->dc[c].length, wide, sizeof wide);
        for (int i = 0; i < 1 << AC_BITS; i++)
            m->dc[c].advance[i] = m->dc[c].length[i] ? 1 : NOT_IN_TABLE;
        c++;
    }
    // Where all blocks share their tables, a lane could never learn which of them it is in.
    int cycle = 1;
    for (int block = 0; block < e->blocks; block++)
        if (e->block[block].dc != e->block->dc || e->block[block].ac != e->block->ac)
            cycle = e->blocks;
    for (int block = 0; block < cycle; block++) {
        int first = block * STATES, next = (block + 1) % cycle;
        for (int read = 0; read < 64; read++) {
            set_node(m, first + read, block, read);
            set_node(m, first + read + NOT_IN_TABLE, block, read);  // tries the same again
        }
        for (int past = 64; past <= 64 + END_OF_BLOCK + 16; past++)
            set_node(m, first + past, next, 0);
    }
}

INLINE uint64_t bits_at(const Machine *m, int64_t bit) {
    return big_endian_word(m->bytes + (bit >> 3)) << (bit & 7);
}

// At a code that the tables lack, it stays where it is.
INLINE void take_steps(const Machine *m, Place *p, int count) {
    size_t node = p->node;
    uint64_t bit = p->bit, blocks = p->blocks, bits = bits_at(m, bit);
    for (int i = 0; i < count; i++) {
        const uint8_t *entry = m->lengths[node] + (bits >> (64 - AC_BITS));
        bits <<= entry[0];
        bit += entry[0];
        node = (size_t)m->state[node] + entry[COLUMN];
        blocks += m->ends_block[node];
    }
    p->bit = bit, p->node = node, p->blocks = blocks;
}

INLINE void take_long_code(const Machine *m, Place *p) {
    size_t state = m->state[p->node];
    const UnitBlock *kind = &m->block[state / STATES];
    bool is_dc = state % STATES == 0;
    const Codes *codes = is_dc ? &kind->dc->codes : &kind->ac->codes;
    int symbol = 0, length = search_code(codes, bits_at(m, p->bit) >> 48, &symbol);
    p->bit += length ? length + (symbol & 15) : 1;
    p->node = state + (is_dc ? 1 : ac_advance(symbol));
    p->blocks += length ? m->ends_block[p->node] : UNKNOWN_CODE;
}

INLINE void take_step(const Machine *m, Place *p) {
    take_steps(m, p, 1);
    if (m->is_stuck[p->node]) take_long_code(m, p);
}

// True once the lane has ended its leg.
INLINE bool take_turn(const Machine *m, Lane *lane) {
    if (UNLIKELY(m->is_stuck[lane->at.node])) take_long_code(m, &lane->at);
    if (LIKELY(lane->at.bit + MOST_BITS_IN_TURN < lane->stop)) {
        take_steps(m, &lane->at, STEPS_IN_TURN);
        return false;
    }
    while (lane->at.bit < lane->stop) take_step(m, &lane->at);
    return true;
}

// Of a walk that has come to the last byte before `end`: whether so many blocks end in that byte.
INLINE bool ends_there(const Machine *m, Place p, int64_t blocks, int64_t end) {
    while (p.blocks < blocks && p.bit <= end) take_step(m, &p);
    return p.blocks == blocks && m->state[p.node] % STATES == 0 && p.bit <= end;
}

INLINE Lane interval_lane(const Entropy *e, int interval) {
    const uint32_t *starts = e->scan.starts + interval;
    return (Lane){.at.bit = 8LL * starts[0], .stop = 8LL * starts[1] - 7, .leg = interval};
}

INLINE bool walk_intervals(const Machine *m, const Entropy *e) {
    Lane lanes[LANES];
    int busy = MIN(LANES, e->scan.intervals), next = 0;
    for (; next < busy; next++) lanes[next] = interval_lane(e, next);
    while (busy)
        for (Lane *lane = lanes; lane < lanes + busy; lane++) {
            if (!take_turn(m, lane)) continue;
            int units = MIN(e->restart_interval, e->units - lane->leg * e->restart_interval);
            if (!ends_there(m, lane->at, (int64_t)units * e->blocks, lane->stop + 7)) return false;
            *lane = next < e->scan.intervals ? interval_lane(e, next++) : lanes[--busy];
        }
    return true;
}

INLINE bool starts_at(const Machine *m, const Leg *leg, Place place) {
    return leg->from.bit == place.bit && m->state[leg->from.node] == m->state[place.node];
}

// From where decoding has stopped, in a scan without restart markers.
INLINE bool walk_legs(const Machine *m, const Entropy *e) {
    Place place = {.bit = 8 * (e->bits.next - e->scan.bytes) - (int64_t)e->bits.count};
    int64_t end = 8LL * e->scan.starts[1], bits = end - 7 - place.bit, edges[MOST_LEGS + 1];
    int count = MAX(1, MIN(bits / LEAST_LEG_BITS, MOST_LEGS)), busy = MIN(LANES, (count + 1) / 2);
    Leg legs[MOST_LEGS];
    Lane lanes[LANES];
    for (int i = 0; i <= count; i++) edges[i] = place.bit + bits * i / count;
    for (int i = 0; i < count; i++) legs[i].from.bit = -1;
    for (int i = 0; i < busy; i++) {
        int leg = i * count / busy;
        lanes[i] = (Lane){{.bit = edges[leg]}, {.bit = edges[leg]}, edges[leg + 1], leg};
    }
    // Each lane goes on until it joins the track of one that went ahead.
    while (busy)
        for (Lane *lane = lanes; lane < lanes + busy; lane++) {
            if (!take_turn(m, lane)) continue;
            legs[lane->leg++] = (Leg){lane->from, lane->at};
            if (lane->leg == count || starts_at(m, &legs[lane->leg], lane->at))
                *lane = lanes[--busy];
            else
                lane->from = lane->at, lane->stop = edges[lane->leg + 1];
        }
    for (int i = 0; i < count; i++) {
        if (starts_at(m, &legs[i], place)) {
            int64_t blocks = place.blocks + legs[i].to.blocks - legs[i].from.blocks;
            place = (Place){legs[i].to.bit, legs[i].to.node, blocks};
        }
        while (place.bit < edges[i + 1]) take_step(m, &place);
    }
    return ends_there(m, place, (int64_t)e->left_in_interval * e->blocks, end);
}

INLINE bool walk(const Entropy *e) {
    Machine machine;
    build(&machine, e);
    return e->scan.intervals > 1 ? walk_intervals(&machine, e) : walk_legs(&machine, e);
}

#if HAVE_AVX2  // for BMI2's shifts
AVX2 static bool walk_avx2(const Entropy *e) { return walk(e); }
#endif

bool walk_rest(const Entropy *e) {
    if (e->scan.intervals == 1 && !e->left_in_interval) return true;
#if HAVE_AVX2
    if (cpu_has_avx2()) return walk_avx2(e);
#endif
    return walk(e);
}
