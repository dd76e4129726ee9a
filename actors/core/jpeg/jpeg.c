// Decides which units a crop needs, and takes them through the stages a row of units at a time.
#include <stdlib.h>

#include "stages.h"

enum { MOST_MEMORY_KEPT = 4 << 20 };

struct JpegDecoder {
    DcTable dc[TABLE_IDS];
    AcTable ac[TABLE_IDS];
    uint8_t *memory;
    size_t capacity;
};

typedef struct {
    int start, stop;
} Span;

typedef struct {
    Span rows, columns;
} Area;

// One component, as wide as the needed units.
typedef struct {
    int tall, pairs;  // rows of blocks in a row of units, and pairs of blocks in each
    Quantiser quantiser;
    int16_t *coefficients;
    uint8_t *samples;  // a ring of two rows of units, as upsampling looks a row up and down
    size_t stride;
    uint8_t *upsampled;  // one row
} Plane;

typedef struct {
    Header header;
    Area crop;    // in pixels
    Area needed;  // in units: what the crop's pixels depend on
    Entropy entropy;
    Plane plane[MAX_COMPONENTS];
} Job;

JpegDecoder *jpeg_decoder_new(void) { return calloc(1, sizeof(JpegDecoder)); }

void jpeg_decoder_free(JpegDecoder *decoder) {
    if (decoder) free(decoder->memory);
    free(decoder);
}

// The pieces of `size` pixels that cover these pixels and a margin, within `whole`.
static Span covering(Span pixels, int margin, int whole, int size) {
    return (Span){MAX(pixels.start - margin, 0) / size,
                  (MIN(pixels.stop + margin, whole) - 1) / size + 1};
}

static void choose_units(Job *job) {
    const Header *h = &job->header;
    Span rows = job->crop.rows, columns = job->crop.columns;
    job->needed.rows = covering(rows, h->tall == 2, h->height, 8 * h->tall);
    job->needed.columns = covering(columns, h->wide == 2, h->width, 8 * h->wide);
}

// Each buffer starts on a cache line. Under AddressSanitizer, a gap follows that none may touch.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
enum { GAP = 64 };
#else
#define ASAN_POISON_MEMORY_REGION(at, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(at, size) ((void)0)
enum { GAP = 0 };
#endif

static void *carve(uint8_t *memory, size_t *used, size_t size) {
    uint8_t *buffer = memory ? memory + *used : NULL;
    *used += (size + GAP + 63) / 64 * 64;
    if (buffer) ASAN_UNPOISON_MEMORY_REGION(buffer, size);
    return buffer;
}

// Returns the bytes that it takes. With no memory, it only counts.
static size_t lay_out(Job *job, size_t scan_size, uint8_t *memory) {
    const Header *h = &job->header;
    size_t used = 0, units = job->needed.columns.stop - job->needed.columns.start;
    Scan *scan = &job->entropy.scan;
    scan->bytes = carve(memory, &used, scan_size + SCAN_PADDING);
    scan->starts = carve(memory, &used, sizeof *scan->starts * (scan->intervals + 1));
    for (int c = 0; c < MAX_COMPONENTS; c++) {
        Plane *p = &job->plane[c];
        p->tall = c ? 1 : h->tall;
        p->pairs = (units * (c ? 1 : h->wide) + 1) / 2;
        p->stride = RUN + 16 * p->pairs + RUN;
        p->coefficients = carve(memory, &used, sizeof(int16_t) * PAIR * p->pairs * p->tall);
        p->samples = carve(memory, &used, p->stride * 16 * p->tall);
        p->upsampled = carve(memory, &used, h->wide * p->stride);
    }
    return used;
}

static bool allocate(JpegDecoder *decoder, Job *job, size_t scan_size) {
    size_t size = lay_out(job, scan_size, NULL);
    if (size > decoder->capacity) {
        free(decoder->memory);
        decoder->memory = aligned_alloc(64, size);
        decoder->capacity = decoder->memory ? size : 0;
        if (!decoder->memory) return false;
    }
    ASAN_POISON_MEMORY_REGION(decoder->memory, decoder->capacity);
    lay_out(job, scan_size, decoder->memory);
    return true;
}

static bool prepare_components(JpegDecoder *decoder, Job *job) {
    const Header *h = &job->header;
    Entropy *e = &job->entropy;
    for (int c = 0; c < h->components; c++) {
        Component component = h->component[c];
        DcTable *dc = &decoder->dc[component.dc];
        AcTable *ac = &decoder->ac[component.ac];
        if (!dc_table_build(dc, h->dc_codes[component.dc])) return false;
        if (!ac_table_build(ac, h->ac_codes[component.ac])) return false;
        Plane *p = &job->plane[c];
        quantiser_build(&p->quantiser, component.quantiser);
        memset(p->coefficients, 0, sizeof(int16_t) * PAIR * p->pairs * p->tall);
        for (int y = 0, wide = c ? 1 : h->wide; y < p->tall; y++) {
            int16_t *line = p->coefficients + y * PAIR * p->pairs;
            for (int x = 0; x < wide; x++)
                e->block[e->blocks++] = (UnitBlock){dc, ac, c, line, x, wide};
        }
    }
    // Grey is colour whose chroma is neutral.
    for (int c = h->components; c < MAX_COMPONENTS; c++)
        memset(job->plane[c].upsampled, 128, job->plane[c].stride);
    return true;
}

INLINE uint8_t *sample_row(const Plane *p, int y) {
    return p->samples + (y & (16 * p->tall - 1)) * p->stride + RUN;
}

// Beyond the image's edge, the filter sees the edge's sample again. Where the needed units end
// before the edge, the crop takes nothing from the sample that is made up here.
static void repeat_edges(const Job *job, const Plane *p, int unit_row) {
    Span units = job->needed.columns;
    int count = MIN(8 * units.stop, (job->header.width + 1) / 2) - 8 * units.start;
    for (int y = 0; y < 8; y++) {
        uint8_t *row = sample_row(p, 8 * unit_row + y);
        row[-1] = row[0];
        row[count] = row[count - 1];
    }
}

static bool transform(const Job *job, int unit_row) {
    for (int c = 0; c < job->header.components; c++) {
        const Plane *p = &job->plane[c];
        for (int y = 0; y < p->tall; y++) {
            int16_t *line = p->coefficients + y * PAIR * p->pairs;
            uint8_t *samples = sample_row(p, 8 * (unit_row * p->tall + y));
            if (!idct_pairs(line, p->pairs, &p->quantiser, samples, p->stride)) return false;
        }
        if (c && job->header.wide == 2) repeat_edges(job, p, unit_row);
    }
    return true;
}

// Row `y` of the image, from the first needed unit on.
static const uint8_t *full_chroma(const Job *job, const Plane *p, int y) {
    const Header *h = &job->header;
    if (h->components == 1) return p->upsampled;
    bool is_tall = h->tall == 2;
    const uint8_t *near = sample_row(p, y >> is_tall), *far = near;
    if (is_tall) far = sample_row(p, MIN(MAX(y + (y & 1 ? 1 : -1), 0), h->height - 1) / 2);
    int count = 8 * (job->needed.columns.stop - job->needed.columns.start);
    if (h->wide == 4)
        upsample_fourfold(near, count, p->upsampled);
    else if (h->wide == 2)
        upsample_wide(near, far, is_tall, count, p->upsampled);
    else if (is_tall)
        upsample_tall(near, far, y & 1, count, p->upsampled);
    else
        return near;
    return p->upsampled;
}

static void write_row(const Job *job, int y, uint8_t *rgb) {
    Span columns = job->crop.columns;
    int x = columns.start - 8 * job->header.wide * job->needed.columns.start;
    colour_convert(sample_row(&job->plane[0], y) + x, full_chroma(job, &job->plane[1], y) + x,
                   full_chroma(job, &job->plane[2], y) + x, columns.stop - columns.start, rgb);
}

static bool decode_rows(Job *job, uint8_t *rgb, size_t stride) {
    const Header *h = &job->header;
    Entropy *e = &job->entropy;
    Span needed = job->needed.columns, rows = job->crop.rows;
    for (int row = job->needed.rows.start, y = rows.start; row < job->needed.rows.stop; row++) {
        if (!entropy_go_to(e, row * h->units_across + needed.start) ||
            !entropy_decode(e, needed.stop - needed.start) || !transform(job, row))
            return false;
        // Interpolated downwards, the last row waits for the next units.
        bool waits = h->tall == 2 && row + 1 < job->needed.rows.stop;
        for (; y < MIN(8 * h->tall * (row + 1) - waits, rows.stop); y++)
            write_row(job, y, rgb + (y - rows.start) * stride);
    }
    return true;
}

// Makes the tables, and leaves the job at the start of the scan's bits.
static JpegStatus start(JpegDecoder *decoder, Job *job, const uint8_t *end) {
    const Header *h = &job->header;
    Entropy *e = &job->entropy;
    *e = (Entropy){.units = h->units_down * h->units_across};
    e->restart_interval = h->restart_interval ? h->restart_interval : e->units;
    e->scan.intervals = (e->units - 1) / e->restart_interval + 1;
    choose_units(job);
    if (!allocate(decoder, job, end - h->scan)) return JPEG_NO_MEMORY;
    if (!prepare_components(decoder, job)) return JPEG_IRREGULAR;
    if (scan_unstuff(&e->scan, h->scan, end) != JPEG_OK) return JPEG_IRREGULAR;
    entropy_seek(e, 0);
    return JPEG_OK;
}

static void release_large_memory(JpegDecoder *decoder) {
    if (decoder->capacity <= MOST_MEMORY_KEPT) return;
    free(decoder->memory);
    decoder->memory = NULL;
    decoder->capacity = 0;
}

static bool has_usual_subsampling(const Header *h) {
    if ((h->wide > 2 || h->tall > 2) && (h->wide != 4 || h->tall != 1)) return false;
    // libjpeg-turbo does not interpolate the chroma of so narrow an image.
    return h->wide != 2 || h->width > 4;
}

JpegStatus jpeg_decode_crop(JpegDecoder *decoder, const uint8_t *data, size_t size, bool is_checked,
                            int top, int left, int height, int width, uint8_t *rgb, size_t stride) {
    Job job;
    const Header *h = &job.header;
    JpegStatus status = header_read(&job.header, data, size);
    if (status != JPEG_OK) return status;
    if (!has_usual_subsampling(h)) return JPEG_UNSUPPORTED;
    if (top < 0 || height < 1 || height > h->height - top) return JPEG_BAD_CROP;
    if (left < 0 || width < 1 || width > h->width - left) return JPEG_BAD_CROP;
    job.crop = (Area){{top, top + height}, {left, left + width}};
    status = start(decoder, &job, data + size);
    if (status == JPEG_OK && !decode_rows(&job, rgb, stride)) status = JPEG_IRREGULAR;
    if (status == JPEG_OK && !is_checked && !walk_rest(&job.entropy)) status = JPEG_IRREGULAR;
    release_large_memory(decoder);
    return status;
}

JpegStatus jpeg_check(JpegDecoder *decoder, const uint8_t *data, size_t size) {
    Job job = {.crop = {{0, 1}, {0, 1}}};
    JpegStatus status = header_read(&job.header, data, size);
    if (status == JPEG_OK) status = start(decoder, &job, data + size);
    if (status == JPEG_OK && !walk_rest(&job.entropy)) status = JPEG_IRREGULAR;
    release_large_memory(decoder);
    return status;
}

JpegStatus jpeg_check_markers(JpegDecoder *decoder, const uint8_t *data, size_t size, int shape[3]) {
    Job job = {.crop = {{0, 1}, {0, 1}}};
    JpegStatus status = header_read(&job.header, data, size);
    if (status == JPEG_OK && !has_usual_subsampling(&job.header)) status = JPEG_UNSUPPORTED;
    if (status == JPEG_OK) status = start(decoder, &job, data + size);
    shape[0] = job.header.height, shape[1] = job.header.width, shape[2] = job.header.components;
    release_large_memory(decoder);
    return status;
}
