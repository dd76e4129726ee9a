#include "block.h"

#include <stdlib.h>

// Beyond this, a row's bytes or a place in floats may not be counted exactly.
enum { LONGEST_SIDE = 1 << 20 };

// A sample goes to and fro between two buffers, which stay in the cache.
typedef struct {
    JpegDecoder *decoder;
    Buffer decoded, between[2], work;
} Scratch;

static const Step *after(const Step *step) { return (const Step *)(step->arguments + step->count); }

static bool fits(int height, int width) {
    return 0 < height && height <= LONGEST_SIDE && 0 < width && width <= LONGEST_SIDE;
}

static Image image_in(Buffer *buffer, int height, int width) {
    size_t stride = 3 * (size_t)width;
    return (Image){buffer_reserve(buffer, height * stride), stride, height, .width = width};
}

static bool crop(Image *image, const Step *step) {
    double top = step->arguments[0], left = step->arguments[1];
    if (top < 0 || left < 0 || top + step->height > image->height ||
        left + step->width > image->width)
        return false;
    image->pixels = row_of(*image, (int)top) + 3 * (int)left;
    image->height = step->height, image->width = step->width;
    return true;
}

Kernel kernel_resize_linear, kernel_resize_cubic, kernel_resize_antialiased;

// Whether these steps start with a resize and a crop. If so, only what is `kept` needs to be made.
static bool resizes_and_crops(const Step *step, int count, Image *kept) {
    Kernel *kernel = count < 2 ? NULL : step->kernel;
    if (kernel != kernel_resize_linear && kernel != kernel_resize_cubic &&
        kernel != kernel_resize_antialiased)
        return false;
    const Step *next = after(step);
    if (next->kernel || !fits(step->height, step->width) || !fits(next->height, next->width))
        return false;
    double top = next->arguments[0], below = step->height - top - next->height;
    double left = next->arguments[1], right = step->width - left - next->width;
    if (top < 0 || below < 0 || left < 0 || right < 0) return false;
    *kept = (Image){.height = next->height,
                    .width = next->width,
                    .around = {(int)top, (int)below, (int)left, (int)right}};
    return true;
}

// The source pixels that no filter reaches from the other side of so many that are `cropped`.
static int unused(int cropped, Scaling s) {
    double scale = (double)s.before / s.after;
    return (int)fmax(cropped * scale - 3 * fmax(scale, 1) - 2, 0);
}

// No pixels, if it is left to the library. With `steps`, it leaves out what they do not use.
static Image decode(Scratch *scratch, const Task *task, const Step *steps) {
    if (!fits(task->height, task->width)) return (Image){0};
    Image part = {.height = task->height, .width = task->width}, kept;
    if (steps && resizes_and_crops(steps, task->steps, &kept)) {
        Scaling down = scaling_down(part, kept), across = scaling_across(part, kept);
        part.around =
            (Margins){unused(kept.around.above, down), unused(kept.around.below, down),
                      unused(kept.around.left, across), unused(kept.around.right, across)};
    }
    Margins around = part.around;
    Image image = image_in(&scratch->decoded, part.height - around.above - around.below,
                           part.width - around.left - around.right);
    image.around = around;
    bool is_checked = task->origin == FROM_CHECKED_JPEG;
    if (image.pixels &&
        jpeg_decode_crop(scratch->decoder, task->input, task->size, is_checked, task->orientation,
                         task->top + around.above, task->left + around.left, image.height,
                         image.width, image.pixels, image.stride) == JPEG_OK)
        return image;
    return (Image){0};
}

#if HAVE_AVX2
// Into one of two views: sixteen pixels at a time, each followed by three bytes that stay.
WIDE static int deliver_wide(const uint8_t *row, uint8_t *out, int width) {
    int8_t places[96];
    for (int i = 0; i < 96; i++) places[i] = i % 6 < 3 ? 3 * (i / 6 - i / 16 * 16 / 6) + i % 6 : -1;
    int x = 0;
    for (; x + 19 <= width; x += 16)  // a load may reach three pixels further
        for (int at = 0; at < 96; at += 32) {
            const uint8_t *pixels = row + 3 * x;
            __builtin_prefetch(out + 6 * x + at + 2048, 1);
            __m256i bytes = load_halves(pixels + at / 6 * 3, pixels + (at + 16) / 6 * 3);
            __m256i order = load_32(places + at), others = load_32(out + 6 * x + at);
            store_32(out + 6 * x + at,
                     _mm256_blendv_epi8(_mm256_shuffle_epi8(bytes, order), others, order));
        }
    return x;
}
#endif

static void deliver(Image image, uint8_t *output, int views) {
    size_t pitch = 3 * (size_t)views;
    image = joined(image);
    for (int y = 0; y < image.height; y++, output += pitch * image.width) {
        const uint8_t *row = row_of(image, y);
        if (views == 1)
            memcpy(output, row, pitch * image.width);
        else
            for (int x = views == 2 ? IF_WIDE(deliver_wide(row, output, image.width)) : 0;
                 x < image.width; x++)
                memcpy(output + pitch * x, row + 3 * (size_t)x, 3);
    }
}

static bool run(Scratch *scratch, const Task *task, Image image, const Step *step) {
    if (!image.pixels || !fits(image.height, image.width)) return false;
    for (int left = task->steps, turn = 0; left--; step = after(step)) {
        if (!fits(step->height, step->width)) return false;
        if (!step->kernel) {
            if (!crop(&image, step)) return false;
            continue;
        }
        const Step *own = step;
        Image result = {.height = step->height, .width = step->width};
        if (resizes_and_crops(step, left + 1, &result)) step = after(step), left--;
        result.stride = 3 * (size_t)result.width;
        result.pixels =
            left || task->views > 1
                ? image_in(&scratch->between[turn ^= 1], result.height, result.width).pixels
                : task->output;
        if (!result.pixels || !own->kernel(image, result, own->arguments, &scratch->work))
            return false;
        image = result, image.around = (Margins){0};
    }
    if (image.pixels != task->output) deliver(image, task->output, task->views);
    return true;
}

void block_run(JpegDecoder *decoder, Task *tasks, int count, const Step *steps) {
    Scratch scratch = {.decoder = decoder};
    Image source = {0};
    for (Task *task = tasks; task < tasks + count; task++) {
        bool is_shared = task + 1 < tasks + count && task[1].origin == FROM_SAME;
        if (task->origin == FROM_JPEG || task->origin == FROM_CHECKED_JPEG)
            source = decode(&scratch, task, is_shared ? NULL : steps);
        if (task->origin == FROM_PIXELS)
            source = (Image){task->input, task->size, task->height, .width = task->width};
        task->done = run(&scratch, task, source, steps);
        for (int i = 0; i < task->steps; i++) steps = after(steps);
    }
    free(scratch.decoded.memory);
    free(scratch.between[0].memory);
    free(scratch.between[1].memory);
    free(scratch.work.memory);
}
