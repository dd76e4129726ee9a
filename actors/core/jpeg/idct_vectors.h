// The inverse DCT on vectors of any width, in which each 128 bits work on one block.
// jpeg_idct.c includes this once for each width, with these defined:
// TARGET, Vector, V(intrinsic), NAMED(function), and NAMED(repeat), NAMED(take) and NAMED(put).

TARGET INLINE Vector NAMED(times)(Vector a, const int16_t *factors) {
    return V(madd_epi16)(a, V(set1_epi32)(two(factors)));
}

// Four columns, from their rows 0 and 4, 2 and 6, 1 and 3, 5 and 7.
TARGET INLINE void NAMED(columns)(Vector r04, Vector r26, Vector r13, Vector r57, Vector out[8]) {
    for (int i = 0; i < 2; i++) {
        Vector base = NAMED(times)(r04, (int16_t[]){EVEN[i][0], EVEN[i][2]});
        Vector turn = NAMED(times)(r26, (int16_t[]){EVEN[i][1], EVEN[i][3]});
        base = V(add_epi32)(base, V(set1_epi32)(COLUMN_BIAS));
        for (int mirrored = 0; mirrored < 2; mirrored++) {
            int y = mirrored ? 3 - i : i;
            Vector even = mirrored ? V(sub_epi32)(base, turn) : V(add_epi32)(base, turn);
            Vector odd = V(add_epi32)(NAMED(times)(r13, ODD[y]), NAMED(times)(r57, ODD[y] + 2));
            out[y] = V(srai_epi32)(V(add_epi32)(even, odd), COLUMN_SHIFT);
            out[7 - y] = V(srai_epi32)(V(sub_epi32)(even, odd), COLUMN_SHIFT);
        }
    }
}

// What the row's inputs `a` and `a + 2` add to its first four outputs.
TARGET INLINE Vector NAMED(share)(Vector row, int a) {
    const int16_t(*m)[4] = a % 2 ? ODD : EVEN;
    int j = a / 2;
    __m128i factors = _mm_setr_epi32(two(m[0] + j), two(m[1] + j), two(m[2] + j), two(m[3] + j));
    Vector inputs = V(shuffle_epi8)(row, V(set1_epi32)(a * 0x2020202 + 0x5040100));
    return V(madd_epi16)(inputs, NAMED(repeat)(factors));
}

// Needs no transposition. The outputs come in the order 0 1 2 3 7 6 5 4.
TARGET INLINE Vector NAMED(row)(Vector row) {
    Vector even = V(add_epi32)(NAMED(share)(row, 0), NAMED(share)(row, 4));
    Vector odd = V(add_epi32)(NAMED(share)(row, 1), NAMED(share)(row, 5));
    even = V(add_epi32)(even, V(set1_epi32)(ROW_BIAS));
    return V(packs_epi32)(V(srai_epi32)(V(add_epi32)(even, odd), ROW_SHIFT),
                          V(srai_epi32)(V(sub_epi32)(even, odd), ROW_SHIFT));
}

// `pairs` must fill whole vectors.
TARGET static bool NAMED(idct)(int16_t *coefficients, int pairs, const Quantiser *q,
                               uint8_t *samples, size_t stride) {
    enum { PAIRS = sizeof(Vector) / 32 };
    Vector largest = {0};
    for (; pairs > 0; pairs -= PAIRS, coefficients += PAIRS * PAIR, samples += PAIRS * 16) {
        Vector r[8], left[8], right[8], sums = {0};
        for (int y = 0; y < 8; y++) {
            Vector row = NAMED(take)(coefficients + y * PAIR_ROW);
            Vector cap = NAMED(repeat)(_mm_loadu_si128((const void *)(q->cap + 8 * y)));
            Vector step = NAMED(repeat)(_mm_loadu_si128((const void *)(q->step + 8 * y)));
            sums = V(add_epi16)(sums, V(mullo_epi16)(V(min_epu16)(V(abs_epi16)(row), cap), step));
            r[y] = V(mullo_epi16)(row, step);
        }
        largest = V(max_epu16)(largest, sums);
        NAMED(columns)(V(unpacklo_epi16)(r[0], r[4]), V(unpacklo_epi16)(r[2], r[6]),
                       V(unpacklo_epi16)(r[1], r[3]), V(unpacklo_epi16)(r[5], r[7]), left);
        NAMED(columns)(V(unpackhi_epi16)(r[0], r[4]), V(unpackhi_epi16)(r[2], r[6]),
                       V(unpackhi_epi16)(r[1], r[3]), V(unpackhi_epi16)(r[5], r[7]), right);
#pragma GCC unroll 4
        for (int y = 0; y < 8; y += 2) {
            Vector upper = NAMED(row)(V(packs_epi32)(left[y], right[y]));
            Vector lower = NAMED(row)(V(packs_epi32)(left[y + 1], right[y + 1]));
            NAMED(put)(V(packus_epi16)(upper, lower), samples + y * stride, stride);
        }
    }
    Vector excess = V(subs_epu16)(largest, V(set1_epi16)(LARGEST_COLUMN));
    return !memcmp(&excess, &(Vector){0}, sizeof excess);
}

#undef TARGET
#undef Vector
#undef V
#undef NAMED
