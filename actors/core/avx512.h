// What the functions marked AVX512 share.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

#if HAVE_AVX2
#include <immintrin.h>

// A vector whose byte `i` is this expression.
#define EACH_BYTE(expression)                                  \
    ({                                                         \
        uint8_t bytes_[64];                                    \
        for (int i = 0; i < 64; i++) bytes_[i] = (expression); \
        _mm512_loadu_si512(bytes_);                            \
    })

#define EVERY_SECOND 0x5555555555555555
#define EVERY_FOURTH 0x1111111111111111

// The mask of so many bytes, or of all or none beyond those bounds.
AVX512 INLINE __mmask64 first_bytes(ptrdiff_t count) {
    return count >= 64 ? ~0ull : count > 0 ? (1ull << count) - 1 : 0;
}

// Bytes 0, 3, 6... of `a`, bytes 1, 4, 7... of `b`, and the rest of `c`. As 3 and 64 have no common
// factor, this sorts three vectors of RGB by channel, and back again.
AVX512 INLINE __m512i in_turns(__m512i a, __m512i b, __m512i c) {
    const __mmask64 thirds = 0x9249249249249249;
    return _mm512_mask_blend_epi8(thirds << 2, _mm512_mask_blend_epi8(thirds << 1, a, b), c);
}
#endif
