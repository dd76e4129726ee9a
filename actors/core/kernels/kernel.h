// What a pixel kernel is, and what kernels share.
//
// A kernel's arithmetic is the definition of its operation, and gives the same bytes on every
// processor. So the order of floating-point operations, and which are fused, must not change.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "../avx512.h"

typedef struct {
    int above, below, left, right;
} Margins;

typedef struct {  // RGB
    uint8_t *pixels;
    size_t stride;
    int height, width;
    Margins around;  // a resize may be given, and asked for, only a part of an image
} Image;

// One axis of a resize.
typedef struct {
    int before, given_from, given;
    int after, wanted_from, wanted;
} Scaling;

// Memory that is used again from sample to sample.
typedef struct {
    uint8_t *memory;
    size_t size;
} Buffer;

// At least `size` bytes at a multiple of 64, or NULL. What the buffer held is lost.
void *buffer_reserve(Buffer *buffer, size_t size);

// Fills `to` from `from`, which is other memory. False leaves the sample to the libraries.
typedef bool Kernel(Image from, Image to, const double *arguments, Buffer *work);

// KERNEL(name) { ... } defines and exports one. Its body, with the INLINE functions that it calls,
// is compiled three times, so that plain loops become AVX2 or AVX-512 where the processor has it.
//
// Where that is too slow, a function marked WIDE does the start of a row and says how far it came:
// `for (int x = IF_WIDE(start_of(row)); x < width; x++)`. One marked AVX512 does all or nothing.
#define KERNEL_PARAMETERS                                                  \
    Image from, Image to, __attribute__((unused)) const double *arguments, \
        __attribute__((unused)) Buffer *work

#define KERNEL(name)                                                                               \
    INLINE bool name##_body(KERNEL_PARAMETERS);                                                    \
    FOR_EACH_PROCESSOR(kernel_##name, name##_body, (from, to, arguments, work), KERNEL_PARAMETERS) \
    INLINE bool name##_body(KERNEL_PARAMETERS)

#if HAVE_AVX2
#define WIDE __attribute__((target("avx2,fma")))
#define IF_WIDE(call) (cpu_has_avx2() ? (call) : 0)
// Exports `name`, which has these parameters and passes them on to `body`.
#define FOR_EACH_PROCESSOR(name, body, passed, ...)                       \
    WIDE static bool name##_wide(__VA_ARGS__) { return body passed; }     \
    AVX512 static bool name##_avx512(__VA_ARGS__) { return body passed; } \
    EXPORT bool name(__VA_ARGS__) {                                       \
        if (cpu_has_avx512()) return name##_avx512 passed;                \
        return cpu_has_avx2() ? name##_wide passed : body passed;         \
    }

WIDE INLINE __m256i load_32(const void *at) { return _mm256_loadu_si256(at); }
WIDE INLINE void store_32(void *at, __m256i bytes) { _mm256_storeu_si256(at, bytes); }
WIDE INLINE __m256i load_halves(const void *low, const void *high) {
    return _mm256_loadu2_m128i(high, low);
}
// The low half first, so that the high one may overlap it.
WIDE INLINE void store_halves(void *low, void *high, __m256i bytes) {
    _mm_storeu_si128(low, _mm256_castsi256_si128(bytes));
    _mm_storeu_si128(high, _mm256_extracti128_si256(bytes, 1));
}
// The first twelve bytes of each half.
WIDE INLINE void store_24(uint8_t *at, __m256i bytes) {
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
    _mm_storeu_si128((void *)at, _mm256_castsi256_si128(bytes));
    _mm_storel_epi64((void *)(at + 16), _mm256_extracti128_si256(bytes, 1));
}
// Eight bytes as 32-bit integers, and 32 such integers as bytes, clipped.
WIDE INLINE __m256i load_8(const void *at) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
WIDE INLINE __m256i pack_32(const __m256i v[4]) {
    __m256i bytes =
        _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
// Picks bytes within each half; -1 gives zero.
#define PLACES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
#define SHUFFLE(bytes, ...) _mm256_shuffle_epi8(bytes, PLACES(__VA_ARGS__))

#else
#define IF_WIDE(call) 0
#define FOR_EACH_PROCESSOR(name, body, passed, ...) \
    EXPORT bool name(__VA_ARGS__) { return body passed; }
#endif

INLINE uint8_t *row_of(Image image, int y) { return image.pixels + y * image.stride; }
INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int low, int high) { return least(most(value, low), high); }
INLINE size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

INLINE Scaling scaling_down(Image from, Image to) {
    return (Scaling){
        from.around.above + from.height + from.around.below, from.around.above, from.height,
        to.around.above + to.height + to.around.below,       to.around.above,   to.height};
}

INLINE Scaling scaling_across(Image from, Image to) {
    return (Scaling){
        from.around.left + from.width + from.around.right, from.around.left, from.width,
        to.around.left + to.width + to.around.right,       to.around.left,   to.width};
}

// Mirrored about the first and last place.
INLINE int reflected(int at, int size) {
    int period = most(2 * size - 2, 1);
    at = most(at, -at) % period;
    return at < size ? at : period - at;
}

// For work that treats each pixel alone: an image without gaps becomes one row.
INLINE Image joined(Image image) {
    size_t row = 3 * (size_t)image.width, size = row * image.height;
    if (image.stride != row || size > INT32_MAX / 4) return image;
    return (Image){image.pixels, size, 1, .width = image.width * image.height};
}

INLINE void join_rows(Image *from, Image *to) {
    if (joined(*from).height == joined(*to).height) *from = joined(*from), *to = joined(*to);
}

// Ties go to the even number. Unlike lrintf, every compiler vectorises it. For |value| < 2^22.
INLINE int nearest(float value) { return (int)(value + 0x1.8p23f - 0x1.8p23f); }
INLINE uint8_t nearest_byte(float value) { return clamp(nearest(value), 0, 255); }

// Sets each pointer to so many zero bytes of the buffer.
typedef struct {
    void *pointer;
    size_t size;
} Part;
bool buffer_share(Buffer *buffer, const Part *parts, int count);
#define PART(array, count) {&(array), (count) * sizeof *(array)}
#define SHARE(buffer, ...) \
    buffer_share(buffer, (Part[]){__VA_ARGS__}, sizeof((Part[]){__VA_ARGS__}) / sizeof(Part))
