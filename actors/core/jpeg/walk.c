// Finds where each block starts, and whether the scan is sound. It reads only the codes' lengths.
//
// The scan is cut into legs, which lanes walk side by side. A restart interval starts a leg. Within
// one, a lane starts at any bit as if a unit began there, and soon falls into step with the true
// walk, as Huffman codes do. Such a guess decides nothing: a lane's blocks count only from one that
// starts where a true block does, with the same tables. What no lane has covered is walked here.
#include "stages.h"

enum {
    LEAST_LEG_BITS = 2048,
    // With more, a leg would outlast the log.
    MOST_LEG_BITS = 16 * MOST_TURNS,
    MOST_LEG_BLOCKS = MOST_TURNS / 3,
    OVERLAP = 512,  // bits that a lane walks of the next leg, whose lane is not yet in step
};

typedef struct {
    const Entropy *entropy;
    Legs legs;
    int count, interval_of[MOST_LANES];
    // The true walk has found the start of `block`, in an interval that ends before `stop`.
    int interval, block, stop;
    uint32_t end;
} Walk;

// False at an unknown code, or beyond the interval's end.
static bool walk_one_block(Walk *w) {
    const Entropy *e = w->entropy;
    const Tables *tables = &e->tables[e->tables_of[w->block % e->cycle]];
    uint32_t bit = e->starts[w->block], entry = entry_for(tables->dc, bits_at(e->scan.bytes, bit));
    if (bit > w->end) return false;
    uint32_t read = entry & 0xFF00;
    for (bit += entry & LENGTH; !(read & BLOCK_ENDED);) {
        uint64_t bits = bits_at(e->scan.bytes, bit);
        for (int step = 0; step < 2 && !(read & BLOCK_ENDED); step++) {
            entry = entry_for(tables->pairs, bits);
            bits <<= entry & LENGTH, bit += entry & LENGTH, read += entry & 0xFF00;
        }
    }
    if (read >= UNKNOWN_CODE) return false;
    // A block whose last coefficient is set has no end code, so a second symbol is void.
    if ((read - (entry >> 16 & 0xFF00)) & BLOCK_ENDED) bit -= entry >> 16 & LENGTH;
    e->starts[++w->block] = bit;
    return true;
}

// An interval's blocks end within its last byte.
static bool end_interval(Walk *w) {
    while (w->block < w->stop)
        if (!walk_one_block(w)) return false;
    return w->interval < 0 || w->end - w->entropy->starts[w->stop] < 8;
}

static void start_interval(Walk *w, int interval) {
    const Entropy *e = w->entropy;
    w->interval = interval;
    w->block = interval * e->interval_blocks;
    w->stop = MIN(w->block + e->interval_blocks, e->blocks);
    w->end = 8 * e->scan.starts[interval + 1];
    e->starts[w->block] = 8 * e->scan.starts[interval];
}

// Walks on until it meets the blocks that a lane has found, and takes those over.
static bool join(Walk *w, const uint32_t *found, int count) {
    const Entropy *e = w->entropy;
    for (int i = 0; i < count && w->block < w->stop;) {
        uint32_t bit = found[i] & ~AFTER_UNKNOWN_CODE, true_bit = e->starts[w->block];
        if (bit > true_bit) {
            if (!walk_one_block(w)) return false;
        } else if (i++, bit == true_bit && (w->block - (i - 1)) % e->cycle == 0) {
            uint32_t *out = e->starts + w->block + 1, flags = 0;
            int taken = MIN(count - i, w->stop - w->block);
            for (int j = 0; j < taken; j++) flags |= out[j] = found[i + j];
            w->block += taken;
            return !(flags & AFTER_UNKNOWN_CODE);
        }
    }
    return true;
}

static bool walk_legs(Walk *w, Log log) {
    for (int lane = w->count; lane < MOST_LANES; lane++)
        w->legs.start[lane] = w->legs.stop[lane] = 0;
    int turns = lanes()->walk(w->entropy, &w->legs, log);
    for (int lane = 0; lane < w->count; lane++) {
        if (w->interval_of[lane] != w->interval) {
            if (!end_interval(w)) return false;
            start_interval(w, w->interval_of[lane]);
        }
        uint32_t found[1 + MOST_TURNS + LOG_WIDTH];
        found[0] = w->legs.start[lane];
        uint32_t *end =
            lanes()->collect(&log[lane / LOG_WIDTH][0][lane % LOG_WIDTH], turns, found + 1);
        if (!join(w, found, end - found)) return false;
    }
    w->count = 0;
    return true;
}

// So that all lanes have work in each round.
static uint32_t leg_bits(const Entropy *e, const Span *intervals, int count) {
    int64_t bits = 0, blocks = 0, width = lanes()->count;
    for (const Span *span = intervals; span < intervals + count; span++) {
        bits += 8 * (e->scan.starts[span->stop] - e->scan.starts[span->start]);
        blocks += MIN((int64_t)(span->stop - span->start) * e->interval_blocks, e->blocks);
    }
    int64_t rounds = MAX(bits / MOST_LEG_BITS, blocks / MOST_LEG_BLOCKS) / width + 1;
    return MAX(bits / (rounds * width) + 1, LEAST_LEG_BITS);
}

bool walk(const Entropy *e, const Span *intervals, int count, Log log) {
    Walk w = {e, .interval = -1};
    uint32_t longest = leg_bits(e, intervals, count);
    for (const Span *span = intervals; span < intervals + count; span++)
        for (int interval = span->start; interval < span->stop; interval++) {
            uint64_t start = 8 * e->scan.starts[interval], end = 8 * e->scan.starts[interval + 1];
            for (int leg = 0, legs = (end - start) / longest + 1; leg < legs; leg++) {
                w.legs.start[w.count] = start + (end - start) * leg / legs;
                w.legs.stop[w.count] = MIN(start + (end - start) * (leg + 1) / legs + OVERLAP, end);
                w.interval_of[w.count++] = interval;
                if (w.count == lanes()->count && !walk_legs(&w, log)) return false;
            }
        }
    return walk_legs(&w, log) && end_interval(&w);
}
