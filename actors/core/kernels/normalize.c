// The pass in the rank: bytes to (x - offset) * scale in floats.
//
// A batch is larger than the cache, so the stores go past it, and read no memory first.
#include "kernel.h"

typedef struct {
    const uint8_t *bytes;
    size_t step;  // from one byte to the next
    float *out;
    size_t count;
    const float *offsets, *scales;
    size_t period;  // after which those repeat
} Run;

INLINE void convert(Run run, size_t start, size_t stop) {
    for (size_t at = start, phase = start % run.period; at < stop; at++) {
        run.out[at] = (run.bytes[at * run.step] - run.offsets[phase]) * run.scales[phase];
        if (++phase == run.period) phase = 0;
    }
}

enum { LONGEST_PERIOD = 64 };

#if HAVE_AVX2
WIDE INLINE __m256i load_apart(const uint8_t *at, size_t step) {
    if (step == 1) return load_8(at);
    if (step == 3)
        return SHUFFLE(load_halves(at, at + 12), 0, -1, -1, -1, 3, -1, -1, -1, 6, -1, -1, -1, 9, -1,
                       -1, -1);
    return _mm256_setr_epi32(at[0], at[step], at[2 * step], at[3 * step], at[4 * step],
                             at[5 * step], at[6 * step], at[7 * step]);
}

WIDE static size_t convert_wide(Run run) {
    size_t at = -(uintptr_t)run.out % 32 / sizeof(float), length = 8 * run.period;
    if (run.period > LONGEST_PERIOD || at > run.count) return 0;
    convert(run, 0, at);
    float offsets[8 * LONGEST_PERIOD], scales[8 * LONGEST_PERIOD];
    for (size_t i = 0; i < length; i++)
        offsets[i] = run.offsets[(at + i) % run.period], scales[i] = run.scales[(at + i) % run.period];
    for (size_t phase = 0; at + 11 <= run.count; at += 8) {  // a load may reach two pixels further
        __m256 values = _mm256_cvtepi32_ps(load_apart(run.bytes + at * run.step, run.step));
        values = _mm256_sub_ps(values, _mm256_loadu_ps(offsets + phase));
        _mm256_stream_ps(run.out + at, _mm256_mul_ps(values, _mm256_loadu_ps(scales + phase)));
        phase = phase + 8 == length ? 0 : phase + 8;
    }
    _mm_sfence();
    return at;
}

// Each store is a whole line of the cache.
AVX512 static size_t convert_avx512(Run run) {
    size_t at = -(uintptr_t)run.out % 64 / sizeof(float), length = 16 * run.period;
    if (run.period > LONGEST_PERIOD || run.step > 4 || at > run.count) return 0;
    convert(run, 0, at);
    float offsets[16 * LONGEST_PERIOD], scales[16 * LONGEST_PERIOD];
    for (size_t i = 0; i < length; i++)
        offsets[i] = run.offsets[(at + i) % run.period], scales[i] = run.scales[(at + i) % run.period];
    __m512i places = EACH_BYTE(i / 4 * run.step);
    __mmask64 needed = first_bytes(15 * run.step + 1);
    for (size_t phase = 0; at + 16 <= run.count; at += 16) {
        __builtin_prefetch(run.bytes + at * run.step + 2048);
        __m512i bytes = _mm512_maskz_loadu_epi8(needed, run.bytes + at * run.step);
        __m512 values = _mm512_cvtepi32_ps(_mm512_maskz_permutexvar_epi8(EVERY_FOURTH, places, bytes));
        values = _mm512_sub_ps(values, _mm512_loadu_ps(offsets + phase));
        _mm512_stream_ps(run.out + at, _mm512_mul_ps(values, _mm512_loadu_ps(scales + phase)));
        phase = phase + 16 == length ? 0 : phase + 16;
    }
    _mm_sfence();
    return at;
}
#endif

static void convert_all(Run run) {
    size_t done = IF_AVX512(convert_avx512(run));
    convert(run, done ? done : IF_WIDE(convert_wide(run)), run.count);
}

// Images of `pixels` x `channels` bytes, to the same layout or to one plane for each channel.
EXPORT void normalize(const uint8_t *bytes, float *out, size_t images, size_t pixels,
                      size_t channels, bool planes, const float *offsets, const float *scales) {
    size_t size = pixels * channels;
    if (!planes) convert_all((Run){bytes, 1, out, images * size, offsets, scales, channels});
    for (size_t image = 0; planes && image < images; image++)
        for (size_t c = 0; c < channels; c++)
            convert_all((Run){bytes + image * size + c, channels, out + image * size + c * pixels,
                              pixels, offsets + c, scales + c, 1});
}

// Gives each row of a batch a share of the row before it, and the first of the last.
INLINE bool blend(float *rows, size_t count, size_t length, float own, float other) {
    enum { RUN = 1024 };
    for (size_t start = 0; start < length; start += RUN) {
        size_t run = length - start < RUN ? length - start : RUN;
        float before[RUN];
        memcpy(before, rows + (count - 1) * length + start, run * sizeof *before);
        for (float *row = rows + start; row < rows + count * length; row += length)
            for (size_t i = 0; i < run; i++) {
                float value = row[i];
                row[i] = value * own + before[i] * other, before[i] = value;
            }
    }
    return true;
}

FOR_EACH_PROCESSOR(blend_rows, blend, (rows, count, length, own, other), float *rows, size_t count,
                   size_t length, float own, float other)
