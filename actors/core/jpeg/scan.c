// Copies the scan without its stuffed zeros and markers, so the bit reader needs no branch.
// It goes to the very end: a stray marker or a missing end is declined whichever crop is asked.
#include "stages.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

enum { RST0 = 0xD0, EOI = 0xD9 };

// Copies up to the next 0xFF or the end, and perhaps some more. Returns how far that is.
typedef size_t CopyPlain(uint8_t *out, const uint8_t *in, size_t size);

INLINE size_t copy_plain(uint8_t *out, const uint8_t *in, size_t size) {
    const uint8_t *escape = memchr(in, 0xFF, size);
    size_t count = escape ? (size_t)(escape - in) : size;
    memcpy(out, in, count);
    return count;
}

INLINE JpegStatus unstuff(const Scan *scan, const uint8_t *in, const uint8_t *end, CopyPlain copy) {
    uint8_t *out = scan->bytes;
    int interval = 0;
    scan->starts[0] = 0;
    for (;;) {
        size_t count = copy(out, in, end - in);
        in += count;
        out += count;
        if (end - in < 2) return JPEG_IRREGULAR;
        int marker = in[1];
        in += 2;
        if (!marker) {
            *out++ = 0xFF;
            continue;
        }
        scan->starts[++interval] = out - scan->bytes;
        if (interval == scan->intervals) {
            memset(out, 0, SCAN_PADDING);
            return marker == EOI ? JPEG_OK : JPEG_IRREGULAR;
        }
        if (marker != RST0 + ((interval - 1) & 7)) return JPEG_IRREGULAR;
    }
}

#if HAVE_AVX2
AVX2 INLINE size_t copy_plain_avx2(uint8_t *out, const uint8_t *in, size_t size) {
    size_t at = 0;
    for (; at + 64 <= size; at += 64) {
        uint64_t escapes = 0;
        __builtin_prefetch(in + at + 1024);  // the file has left the cache since it was read
        for (int half = 0; half < 64; half += 32) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(in + at + half));
            _mm256_storeu_si256((__m256i *)(out + at + half), bytes);
            uint32_t found = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
            escapes |= (uint64_t)found << half;
        }
        if (escapes) return at + __builtin_ctzll(escapes);
    }
    return at + copy_plain(out + at, in + at, size - at);
}

AVX2 static JpegStatus unstuff_avx2(const Scan *scan, const uint8_t *data, const uint8_t *end) {
    return unstuff(scan, data, end, copy_plain_avx2);
}
#endif

JpegStatus scan_unstuff(const Scan *scan, const uint8_t *data, const uint8_t *end) {
#if HAVE_AVX2
    if (cpu_has_avx2()) return unstuff_avx2(scan, data, end);
#endif
    return unstuff(scan, data, end, copy_plain);
}
