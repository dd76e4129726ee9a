// What lanes_vectors.h needs of each kind of processor.
#include "../avx512.h"
#include "stages.h"

enum { WALKING_STEPS = 5, DECODING_STEPS = 4, TABLES = sizeof(Tables) / sizeof(uint32_t) };
_Static_assert(DECODING_STEPS % 2 == 0, "a turn must leave its last coefficients in found[1]");

typedef struct {
    _Alignas(64) uint32_t places[MOST_LANES], values[MOST_LANES];
} Found;

// By the number of coefficients read, modulo 64: where the last of them lies in its pair of blocks.
static uint8_t place_after[64];
// By a mask of eight lanes: for each, how many below it are clear.
static uint8_t clear_below[256][8];

__attribute__((constructor)) static void fill_tables(void) {
    for (int k = 0; k < 64; k++)
        place_after[(k + 1) % 64] = ZIGZAG[k] / 8 * PAIR_ROW + ZIGZAG[k] % 8;
    for (int mask = 0; mask < 256; mask++)
        for (int i = 0; i < 8; i++)
            clear_below[mask][i] = __builtin_popcount(~mask & ((1 << i) - 1));
}

// ---- Portable C, with the compiler's vectors. A mask is all ones in its lanes.

typedef uint32_t Four __attribute__((vector_size(16), aligned(4), may_alias));
#define FOUR(expression)                                     \
    ({                                                       \
        Four made_;                                          \
        for (int i = 0; i < 4; i++) made_[i] = (expression); \
        made_;                                               \
    })

INLINE Four load_plain(const uint32_t *at) { return *(const Four *)at; }
INLINE void store_plain(uint32_t *at, Four values) { *(Four *)at = values; }
INLINE Four has_none_plain(Four values, uint32_t bits) { return (Four)((values & bits) == 0); }
INLINE int count_plain(Four mask) { return -(mask[0] + mask[1] + mask[2] + mask[3]); }
INLINE Four choose_plain(Four mask, Four a, Four b) { return (mask & a) | (~mask & b); }
INLINE Four add_where_plain(Four mask, Four a, Four b) { return a + (mask & b); }
INLINE Four least_plain(Four a, Four b) { return choose_plain((Four)(a < b), a, b); }
INLINE Four gather_plain(const uint32_t *table, Four at) { return FOUR(table[at[i]]); }
INLINE Four gather_where_plain(Four mask, const uint32_t *table, Four at, Four others) {
    return choose_plain(mask, gather_plain(table, at), others);
}
INLINE Four place_plain(Four state) { return FOUR(place_after[state[i] / ADVANCE % 64]); }

// The lanes that are clear in the mask take the next items in turn.
INLINE Four take_unless_plain(Four mask, Four kept, const uint32_t *items) {
    for (int i = 0; i < 4; items += mask[i++] + 1) kept[i] = mask[i] ? kept[i] : *items;
    return kept;
}

INLINE void load_bits_plain(const uint8_t *bytes, Four bit, Four *high, Four *low) {
    *high = FOUR(bits_at(bytes, bit[i]) >> 32), *low = FOUR((uint32_t)bits_at(bytes, bit[i]));
}

// The bits of an entry's length, at the bottom. Those above them are not defined.
INLINE Four last_bits_plain(Four high, Four entry) { return high >> 1 >> (~entry & LENGTH); }

INLINE void drop_bits_plain(Four *high, Four *low, Four entry) {
    *high = *high << (entry & LENGTH) | last_bits_plain(*low, entry);
    *low <<= entry & LENGTH;
}

static uint32_t *collect_plain(const uint32_t *log, int turns, uint32_t *out) {
#pragma GCC unroll 4
    for (int turn = 0; turn < turns; turn++) {
        uint32_t bit = *out = log[turn * LOG_WIDTH];
        out += bit != 0;
    }
    return out;
}

#define TARGET
#define NAMED(name) name##_plain
#define Vector Four
#define Mask Four
#define WIDTH 4
#define WALKERS 3
#define DECODERS 3
#define FEW_LANES 4
#include "lanes_vectors.h"

#if HAVE_AVX2
// ---- AVX2. Its gather instructions are slower than single loads on most processors.

typedef uint32_t Eight __attribute__((vector_size(32), aligned(4), may_alias));
#define M256(values) ((__m256i)(values))

AVX2 INLINE Eight load_avx2(const uint32_t *at) { return *(const Eight *)at; }
AVX2 INLINE void store_avx2(uint32_t *at, Eight values) { *(Eight *)at = values; }
AVX2 INLINE Eight has_none_avx2(Eight values, uint32_t bits) {
    return (Eight)((values & bits) == 0);
}
AVX2 INLINE int count_avx2(Eight mask) {
    return __builtin_popcount(_mm256_movemask_ps((__m256)mask));
}
AVX2 INLINE Eight choose_avx2(Eight mask, Eight a, Eight b) {
    return (Eight)_mm256_blendv_ps((__m256)b, (__m256)a, (__m256)mask);
}
AVX2 INLINE Eight add_where_avx2(Eight mask, Eight a, Eight b) { return a + (mask & b); }
AVX2 INLINE Eight least_avx2(Eight a, Eight b) { return (Eight)_mm256_min_epu32(M256(a), M256(b)); }

// Loads are quicker than taking a vector apart, which the compiler would do instead.
#define THROUGH_MEMORY(array, vector) \
    uint32_t array[8];                \
    store_avx2(array, vector);        \
    __asm__("" : "+m"(array))

AVX2 INLINE Eight gather_avx2(const uint32_t *table, Eight indices) {
    THROUGH_MEMORY(at, indices);
#define ONE(i) _mm256_set1_epi32(table[at[i]])
#define TWO(i) _mm256_blend_epi32(ONE(i), ONE(i + 1), 0xAA)
    return (Eight)_mm256_blend_epi32(_mm256_blend_epi32(TWO(0), TWO(2), 0xCC),
                                     _mm256_blend_epi32(TWO(4), TWO(6), 0xCC), 0xF0);
}

AVX2 INLINE Eight gather_where_avx2(Eight mask, const uint32_t *table, Eight at, Eight others) {
    return choose_avx2(mask, gather_avx2(table, at), others);
}

AVX2 INLINE Eight place_avx2(Eight state) {
    Eight word = state / (4 * ADVANCE), words[2];
    for (int i = 0; i < 2; i++)
        words[i] = (Eight)_mm256_permutevar8x32_epi32(
            _mm256_loadu_si256((const void *)(place_after + 32 * i)), M256(word));
    word = (Eight)_mm256_blendv_ps((__m256)words[0], (__m256)words[1], (__m256)(word << 28));
    return word >> (state / (ADVANCE / 8) & 24) & 255;
}

AVX2 INLINE Eight take_unless_avx2(Eight mask, Eight kept, const uint32_t *items) {
    __m128i ranks = _mm_loadl_epi64((const void *)clear_below[_mm256_movemask_ps((__m256)mask)]);
    __m256i taken =
        _mm256_permutevar8x32_epi32(M256(load_avx2(items)), _mm256_cvtepu8_epi32(ranks));
    return choose_avx2(mask, kept, (Eight)taken);
}

// A shift by 32 gives 0.
AVX2 INLINE void shift_avx2(Eight *high, Eight *low, Eight count) {
    *high = *high << count | (Eight)_mm256_srlv_epi32(M256(*low), M256(32 - count));
    *low <<= count;
}

AVX2 INLINE void load_bits_avx2(const uint8_t *bytes, Eight bit, Eight *high, Eight *low) {
    THROUGH_MEMORY(at, bit / 8);
    __m256i swap = _mm256_set_epi64x(0x08090A0B0C0D0E0F, 0x0001020304050607, 0x08090A0B0C0D0E0F,
                                     0x0001020304050607),
            words[2];
#define WORD(i) _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)(bytes + at[i])))
#define WORDS(i) _mm256_blend_epi32(WORD(i), WORD(i + 1), 0xCC)
    for (int i = 0; i < 2; i++)
        words[i] =
            _mm256_shuffle_epi8(_mm256_blend_epi32(WORDS(2 * i), WORDS(2 * i + 4), 0xF0), swap);
    *high = (Eight)_mm256_shuffle_ps((__m256)words[0], (__m256)words[1], 0xDD);
    *low = (Eight)_mm256_shuffle_ps((__m256)words[0], (__m256)words[1], 0x88);
    shift_avx2(high, low, bit % 8);
}

AVX2 INLINE Eight last_bits_avx2(Eight high, Eight entry) {
    return (Eight)_mm256_srlv_epi32(M256(high), M256(32 - (entry & LENGTH)));
}

AVX2 INLINE void drop_bits_avx2(Eight *high, Eight *low, Eight entry) {
    shift_avx2(high, low, entry & LENGTH);
}

#define collect_avx2 collect_plain
#define TARGET AVX2
#define NAMED(name) name##_avx2
#define Vector Eight
#define Mask Eight
#define WIDTH 8
#define WALKERS 4
#define DECODERS 3
#define FEW_LANES 6
#include "lanes_vectors.h"

// ---- AVX-512

typedef uint32_t Sixteen __attribute__((vector_size(64), aligned(4), may_alias));
#define M512(values) ((__m512i)(values))
#define ASCENDING ((Sixteen){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

AVX512 INLINE Sixteen load_avx512(const uint32_t *at) { return *(const Sixteen *)at; }
AVX512 INLINE void store_avx512(uint32_t *at, Sixteen values) { *(Sixteen *)at = values; }
AVX512 INLINE __mmask16 has_none_avx512(Sixteen values, uint32_t bits) {
    return _mm512_testn_epi32_mask(M512(values), _mm512_set1_epi32(bits));
}
AVX512 INLINE int count_avx512(__mmask16 mask) { return __builtin_popcount(mask); }
AVX512 INLINE Sixteen choose_avx512(__mmask16 mask, Sixteen a, Sixteen b) {
    return (Sixteen)_mm512_mask_mov_epi32(M512(b), mask, M512(a));
}
AVX512 INLINE Sixteen add_where_avx512(__mmask16 mask, Sixteen a, Sixteen b) {
    return (Sixteen)_mm512_mask_add_epi32(M512(a), mask, M512(a), M512(b));
}
AVX512 INLINE Sixteen least_avx512(Sixteen a, Sixteen b) {
    return (Sixteen)_mm512_min_epu32(M512(a), M512(b));
}

AVX512 INLINE Sixteen gather_where_avx512(__mmask16 mask, const uint32_t *table, Sixteen at,
                                          Sixteen others) {
    return (Sixteen)_mm512_mask_i32gather_epi32(M512(others), mask, M512(at), table, 4);
}

// A gather waits for its register's old value. With a mask that it knows to be full, the compiler
// would not clear that register first.
AVX512 INLINE __mmask16 every_lane(void) {
    __mmask16 mask = 0xFFFF;
    __asm__("" : "+k"(mask));
    return mask;
}

AVX512 INLINE Sixteen gather_avx512(const uint32_t *table, Sixteen at) {
    return gather_where_avx512(every_lane(), table, at, (Sixteen){0});
}

AVX512 INLINE Sixteen place_avx512(Sixteen state) {
    return (Sixteen)_mm512_maskz_permutexvar_epi8(EVERY_FOURTH, M512(state / ADVANCE),
                                                  _mm512_loadu_si512(place_after));
}

AVX512 INLINE Sixteen take_unless_avx512(__mmask16 mask, Sixteen kept, const uint32_t *items) {
    return (Sixteen)_mm512_mask_expand_epi32(M512(kept), _knot_mask16(mask),
                                             M512(load_avx512(items)));
}

// These shifts take their count modulo 32.
AVX512 INLINE void drop_bits_avx512(Sixteen *high, Sixteen *low, Sixteen entry) {
    *high = (Sixteen)_mm512_shldv_epi32(M512(*high), M512(*low), M512(entry));
    *low = (Sixteen)_mm512_shldv_epi32(M512(*low), M512(*low), M512(entry));
}

AVX512 INLINE Sixteen last_bits_avx512(Sixteen high, Sixteen entry) {
    return (Sixteen)_mm512_rolv_epi32(M512(high), M512(entry));
}

AVX512 INLINE void load_bits_avx512(const uint8_t *bytes, Sixteen bit, Sixteen *high,
                                    Sixteen *low) {
    Sixteen order = ASCENDING * 0x08080808 + 0x00010203;
    __m512i at = M512(bit / 8), zero = _mm512_setzero_si512();
    __m512i a =
        _mm512_mask_i32gather_epi64(zero, every_lane(), _mm512_castsi512_si256(at), bytes, 1);
    __m512i b =
        _mm512_mask_i32gather_epi64(zero, every_lane(), _mm512_extracti64x4_epi64(at, 1), bytes, 1);
    *high = (Sixteen)_mm512_permutex2var_epi8(a, M512(order), b);
    *low = (Sixteen)_mm512_permutex2var_epi8(a, M512(order + 0x04040404), b);
    drop_bits_avx512(high, low, bit % 8);
}

AVX512 static uint32_t *collect_avx512(const uint32_t *log, int turns, uint32_t *out) {
    for (; turns > 0; turns -= 16, log += 16 * LOG_WIDTH) {
        __mmask16 inside = _bzhi_u32(0xFFFF, MIN(turns, 16));
        __m512i bits = M512(gather_where_avx512(inside, log, ASCENDING * LOG_WIDTH, (Sixteen){0}));
        __mmask16 ended = _mm512_test_epi32_mask(bits, bits);
        _mm512_storeu_si512(out, _mm512_mask_compress_epi32(bits, ended, bits));
        out += count_avx512(ended);
    }
    return out;
}

#define TARGET AVX512
#define NAMED(name) name##_avx512
#define Vector Sixteen
#define Mask __mmask16
#define WIDTH 16
#define WALKERS 4
#define DECODERS 2
#define FEW_LANES 4
#include "lanes_vectors.h"
#endif

const Lanes *lanes(void) {
#if HAVE_AVX2
    if (cpu_gathers_quickly()) return &LANES_avx512;
    if (cpu_has_avx2()) return &LANES_avx2;
#endif
    return &LANES_plain;
}
