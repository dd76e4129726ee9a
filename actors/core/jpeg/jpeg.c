// Decides which units a crop needs, and takes them through the stages a band of rows at a time.
#include <stdlib.h>

#include "../sanitizer.h"
#include "stages.h"

enum {
    MOST_MEMORY_KEPT = 8 << 20,
    STRIP = 64,         // rows that are turned together
    BAND_BLOCKS = 768,  // fewer leave lanes idle at the end of each band, and more leave the cache
};

struct JpegDecoder {
    Huffman huffman;
    uint8_t *memory;
    size_t capacity;
};

typedef struct {
    Span rows, columns;
} Area;

// Where the stored pixel (y, x) of the crop goes: to first + y * down + x * across.
typedef struct {
    uint8_t *first;
    ptrdiff_t down, across;
} Output;

// One component, as wide as the needed units.
typedef struct {
    int tall, pairs;  // rows of blocks in a row of units, and pairs of blocks in each
    Quantiser quantiser;
    int offset;        // of its coefficients among those of a row of units
    uint8_t *samples;  // a ring of two rows of units, as upsampling looks a row up and down
    size_t stride;
    uint8_t *upsampled;  // one row
} Plane;

typedef struct {
    Header header;
    Area crop;    // in pixels
    Area needed;  // in units: what the crop's pixels depend on
    Output output;
    uint8_t *strip;  // of rows that have yet to be turned, if the output is not as stored
    Entropy entropy;
    Span *intervals;  // that are walked
    Log *log;
    Plane plane[MAX_COMPONENTS];
    int band_rows, row_size;  // rows of units in a band, and coefficients in each
    Queue queue;
    uint32_t *dc;  // of the blocks in the queue
    // Each DC coefficient is stored as a change from the one before. These are before `unit`.
    int unit;
    uint32_t last_dc[MAX_COMPONENTS];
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

// Each buffer starts on a cache line.
static void *carve(uint8_t *memory, size_t *used, size_t size) {
    uint8_t *buffer = memory ? memory + *used : NULL;
    *used += (size + GAP + 63) / 64 * 64;
    if (buffer) ASAN_UNPOISON_MEMORY_REGION(buffer, size);
    return buffer;
}

// With a byte to spare, and an odd number of cache lines, so that a column uses all of the cache.
static size_t strip_stride(const Job *job) {
    return ((3 * (job->crop.columns.stop - job->crop.columns.start) / 64 + 1) | 1) * 64;
}

// Returns the bytes that it takes. With no memory, it only counts.
static size_t lay_out(Job *job, size_t scan_size, uint8_t *memory) {
    const Header *h = &job->header;
    size_t used = 0, units = job->needed.columns.stop - job->needed.columns.start;
    Entropy *e = &job->entropy;
    e->scan.bytes = carve(memory, &used, scan_size + SCAN_PADDING);
    e->scan.starts = carve(memory, &used, sizeof(uint32_t) * (e->scan.intervals + 1));
    e->starts = carve(memory, &used, sizeof(uint32_t) * (e->blocks + MOST_LANES));
    job->intervals = carve(memory, &used, sizeof(Span) * h->units_down);
    job->log = carve(memory, &used, sizeof(Log));
    job->strip = carve(memory, &used, job->output.across == 3 ? 0 : STRIP * strip_stride(job));
    job->row_size = 0;
    for (int c = 0; c < MAX_COMPONENTS; c++) {
        Plane *p = &job->plane[c];
        p->tall = c ? 1 : h->tall;
        p->pairs = (units * (c ? 1 : h->wide) + 1) / 2;
        p->stride = RUN + 16 * p->pairs + RUN;
        p->offset = job->row_size;
        job->row_size += c < h->components ? PAIR * p->pairs * p->tall : 0;
        p->samples = carve(memory, &used, p->stride * 16 * p->tall);
        p->upsampled = carve(memory, &used, h->wide * p->stride);
    }
    size_t rows = job->needed.rows.stop - job->needed.rows.start, blocks = units * e->unit_blocks;
    size_t bands = MAX(rows * blocks / BAND_BLOCKS, 1);
    job->band_rows = (rows + bands - 1) / bands;
    blocks *= job->band_rows;
    Queue *queue = &job->queue;
    queue->spare = job->band_rows * job->row_size;
    queue->coefficients = carve(memory, &used, sizeof(int16_t) * (queue->spare + PAIR));
    // Blocks before the crop pass through the end of the queue, up to a row of them at a time.
    size_t room = sizeof(uint32_t) * (blocks + h->units_across * e->unit_blocks + MOST_LANES);
    queue->bits = carve(memory, &used, room);
    queue->places = carve(memory, &used, room);
    job->dc = carve(memory, &used, room);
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

static JpegStatus prepare_components(JpegDecoder *decoder, Job *job) {
    const Header *h = &job->header;
    Entropy *e = &job->entropy;
    e->tables = decoder->huffman.tables;
    for (int c = 0, block = 0, tables = -1; c < h->components; c++) {
        const Component *own = &h->component[c];
        if (!c || own->dc != own[-1].dc || own->ac != own[-1].ac) {
            JpegStatus status = huffman_build(&decoder->huffman, ++tables, h->dc_codes[own->dc],
                                              h->ac_codes[own->ac]);
            if (status != JPEG_OK) return status;
        }
        Plane *p = &job->plane[c];
        quantiser_build(&p->quantiser, own->quantiser);
        for (int left = c ? 1 : h->tall * h->wide; left--;) e->tables_of[block++] = tables;
        // Where all blocks share their tables, a lane could never learn which of them it is in.
        e->cycle = tables ? e->unit_blocks : 1;
    }
    for (int i = e->cycle; i < e->cycle + LOG_WIDTH; i++)
        e->tables_of[i] = e->tables_of[i - e->cycle];
    // Grey is colour whose chroma is neutral.
    for (int c = h->components; c < MAX_COMPONENTS; c++)
        memset(job->plane[c].upsampled, 128, job->plane[c].stride);
    return JPEG_OK;
}

// Of a file that is known to be sound, only the restart intervals that the crop needs.
static bool walk_scan(Job *job, bool is_checked) {
    const Entropy *e = &job->entropy;
    Span *spans = job->intervals, columns = job->needed.columns;
    int count = 0, units = e->interval_blocks / e->unit_blocks;
    if (!is_checked) spans[count++] = (Span){0, e->scan.intervals};
    for (int row = job->needed.rows.start; is_checked && row < job->needed.rows.stop; row++) {
        int first = row * job->header.units_across, done = count ? spans[count - 1].stop : 0;
        spans[count++] = (Span){MAX((first + columns.start) / units, done),
                                (first + columns.stop - 1) / units + 1};
    }
    return walk(e, spans, count, *job->log);
}

// Where the blocks of each row of units go. All bands share this.
static void find_places(Job *job) {
    const Header *h = &job->header;
    uint32_t *place = job->queue.places;
    for (int unit = 0; unit < job->needed.columns.stop - job->needed.columns.start; unit++)
        for (int c = 0, block = 0; c < h->components; c++) {
            const Plane *p = &job->plane[c];
            for (int y = 0, wide = c ? 1 : h->wide; y < p->tall; y++)
                for (int x = unit * wide; x < (unit + 1) * wide; x++)
                    *place++ = 4 * (p->offset + (y * p->pairs + x / 2) * PAIR + x % 2 * 8) +
                               job->entropy.tables_of[block++];
        }
    for (int blocks = place - job->queue.places, row = 1; row < job->band_rows; row++)
        for (int i = 0; i < blocks; i++) *place++ = job->queue.places[i] + 4 * row * job->row_size;
}

// Puts the blocks up to the unit `stop` after the end of the queue, with their DC coefficients.
static void read_dc(Job *job, int stop) {
    const Entropy *e = &job->entropy;
    int size = e->unit_blocks, luma = job->header.tall * job->header.wide;
    int interval = e->interval_blocks / size, left = interval - job->unit % interval;
    uint32_t *dc = job->dc + job->queue.count, *bits = job->queue.bits + job->queue.count;
    lanes()->read_dc(e, job->unit * size, (stop - job->unit) * size, dc, bits);
    uint32_t y = job->last_dc[0], cb = job->last_dc[1], cr = job->last_dc[2];
    for (int units = stop - job->unit; units--; dc += size) {
        dc[0] = y += dc[0];
        for (int i = 1; i < luma; i++) dc[i] = y += dc[i];
        if (size > luma) dc[luma] = cb += dc[luma], dc[luma + 1] = cr += dc[luma + 1];
        if (!--left) left = interval, y = cb = cr = 0;
    }
    job->unit = stop, job->last_dc[0] = y, job->last_dc[1] = cb, job->last_dc[2] = cr;
}

static bool decode_band(Job *job, Span rows) {
    const Entropy *e = &job->entropy;
    Queue *queue = &job->queue;
    int across = job->header.units_across,
        units = job->needed.columns.stop - job->needed.columns.start;
    queue->count = 0;
    for (int row = rows.start; row < rows.stop; row++) {
        int first = row * across + job->needed.columns.start;
        int restart = first - first % (e->interval_blocks / e->unit_blocks);
        if (restart > job->unit) job->unit = restart, memset(job->last_dc, 0, sizeof job->last_dc);
        while (job->unit < first) read_dc(job, MIN(job->unit + across, first));
        read_dc(job, first + units);
        queue->count += units * e->unit_blocks;
    }
    if (!lanes()->decode(e, queue)) return false;
    for (int i = 0; i < queue->count; i++)
        queue->coefficients[queue->places[i] / 4] = (int16_t)job->dc[i];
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

static bool transform(const Job *job, int unit_row, int16_t *coefficients) {
    for (int c = 0; c < job->header.components; c++) {
        const Plane *p = &job->plane[c];
        for (int y = 0; y < p->tall; y++) {
            int16_t *line = coefficients + p->offset + y * PAIR * p->pairs;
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

// To neighbouring pixels. The fourth byte of each but the last belongs to one that comes later.
static void copy_pixels(uint8_t *to, const uint8_t *from, ptrdiff_t step, int count) {
#pragma GCC unroll 4
    for (; count > 1; count--, to += 3, from += step) memcpy(to, from, 4);
    memcpy(to, from, 3);
}

// The strip has so many rows, from the crop's row `top` on.
static void turn_strip(const Job *job, int top, int rows) {
    Output o = job->output;
    ptrdiff_t stride = strip_stride(job), width = job->crop.columns.stop - job->crop.columns.start;
    uint8_t *first = o.first + top * o.down;
    if (o.across == -3) {
        for (int y = 0; y < rows; y++)
            copy_pixels(first + y * o.down - 3 * (width - 1),
                        job->strip + y * stride + 3 * (width - 1), -3, width);
        return;
    }
    int y = o.down < 0 ? rows - 1 : 0;
    for (int x = 0; x < width; x++) {
        uint8_t *to = first + y * o.down + x * o.across;
        // Each column goes to another row of the output, which the processor does not foresee.
        for (int at = 0; x + 8 < width && at < 3 * rows + 63; at += 64)
            __builtin_prefetch(to + 8 * o.across + MIN(at, 3 * rows - 1), 1);
        copy_pixels(to, job->strip + y * stride + 3 * x, o.down < 0 ? -stride : stride, rows);
    }
}

static void write_row(const Job *job, int y) {
    Span columns = job->crop.columns, rows = job->crop.rows;
    int x = columns.start - 8 * job->header.wide * job->needed.columns.start;
    int row = y - rows.start, in_strip = row % STRIP;
    bool is_turned = job->output.across != 3;
    uint8_t *rgb = is_turned ? job->strip + in_strip * strip_stride(job)
                             : job->output.first + row * job->output.down;
    colour_convert(sample_row(&job->plane[0], y) + x, full_chroma(job, &job->plane[1], y) + x,
                   full_chroma(job, &job->plane[2], y) + x, columns.stop - columns.start, rgb);
    if (is_turned && (in_strip == STRIP - 1 || y == rows.stop - 1))
        turn_strip(job, row - in_strip, in_strip + 1);
}

static bool decode_rows(Job *job) {
    const Header *h = &job->header;
    Span rows = job->crop.rows, band = {0, 0};
    int16_t *coefficients = job->queue.coefficients;
    memset(coefficients, 0, sizeof(int16_t) * job->queue.spare);
    find_places(job);
    for (int row = job->needed.rows.start, y = rows.start; row < job->needed.rows.stop; row++) {
        if (row >= band.stop) {
            band = (Span){row, MIN(row + job->band_rows, job->needed.rows.stop)};
            if (!decode_band(job, band)) return false;
        }
        if (!transform(job, row, coefficients + (row - band.start) * job->row_size)) return false;
        // Interpolated downwards, the last row waits for the next units.
        bool waits = h->tall == 2 && row + 1 < job->needed.rows.stop;
        for (; y < MIN(8 * h->tall * (row + 1) - waits, rows.stop); y++) write_row(job, y);
    }
    return true;
}

// Makes the tables, and takes the markers out of the scan.
static JpegStatus start(JpegDecoder *decoder, Job *job, const uint8_t *end) {
    const Header *h = &job->header;
    Entropy *e = &job->entropy;
    int units = h->units_down * h->units_across;
    int interval = h->restart_interval ? h->restart_interval : units;
    e->unit_blocks = h->wide * h->tall + h->components - 1;
    e->blocks = units * e->unit_blocks;
    e->interval_blocks = interval * e->unit_blocks;
    e->scan.intervals = (units - 1) / interval + 1;
    if (end - h->scan < e->blocks / 4) return JPEG_IRREGULAR;  // a block has two codes
    choose_units(job);
    if (!allocate(decoder, job, end - h->scan)) return JPEG_NO_MEMORY;
    JpegStatus status = prepare_components(decoder, job);
    return status == JPEG_OK ? scan_unstuff(&e->scan, h->scan, end) : status;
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

// One axis of the upright crop, as it is stored. `step` is that between its pixels in the output.
static bool store_axis(Span *span, ptrdiff_t *step, uint8_t **first, int whole, bool is_reversed) {
    if (span->start < 0 || span->stop <= span->start || span->stop > whole) return false;
    if (!is_reversed) return true;
    *first += (span->stop - span->start - 1) * *step;
    *span = (Span){whole - span->stop, whole - span->start}, *step = -*step;
    return true;
}

static bool choose_crop(Job *job, int orientation, Area upright, Output o) {
    const Header *h = &job->header;
    bool swaps = orientation >= 5, mirrors = orientation & 2, upturns = (orientation - 1) & 2;
    if (!store_axis(&upright.rows, &o.down, &o.first, swaps ? h->width : h->height, upturns) ||
        !store_axis(&upright.columns, &o.across, &o.first, swaps ? h->height : h->width, mirrors))
        return false;
    job->crop = swaps ? (Area){upright.columns, upright.rows} : upright;
    job->output = swaps ? (Output){o.first, o.across, o.down} : o;
    return true;
}

JpegStatus jpeg_decode_crop(JpegDecoder *decoder, const uint8_t *data, size_t size, bool is_checked,
                            int orientation, int top, int left, int height, int width, uint8_t *rgb,
                            size_t stride) {
    Job job = {0};
    const Header *h = &job.header;
    JpegStatus status = header_read(&job.header, data, size);
    if (status != JPEG_OK) return status;
    if (!has_usual_subsampling(h)) return JPEG_UNSUPPORTED;
    Area upright = {{top, top + (unsigned)height}, {left, left + (unsigned)width}};
    if (!choose_crop(&job, orientation, upright, (Output){rgb, stride, 3})) return JPEG_BAD_CROP;
    status = start(decoder, &job, data + size);
    if (status == JPEG_OK && !walk_scan(&job, is_checked)) status = JPEG_IRREGULAR;
    if (status == JPEG_OK && !decode_rows(&job)) status = JPEG_IRREGULAR;
    release_large_memory(decoder);
    return status;
}

JpegStatus jpeg_check(JpegDecoder *decoder, const uint8_t *data, size_t size) {
    Job job = {.crop = {{0, 1}, {0, 1}}};
    JpegStatus status = header_read(&job.header, data, size);
    if (status == JPEG_OK) status = start(decoder, &job, data + size);
    if (status == JPEG_OK && !walk_scan(&job, false)) status = JPEG_IRREGULAR;
    release_large_memory(decoder);
    return status;
}

JpegStatus jpeg_check_markers(JpegDecoder *decoder, const uint8_t *data, size_t size,
                              int shape[3]) {
    Job job = {.crop = {{0, 1}, {0, 1}}};
    JpegStatus status = header_read(&job.header, data, size);
    if (status == JPEG_OK && !has_usual_subsampling(&job.header)) status = JPEG_UNSUPPORTED;
    if (status == JPEG_OK) status = start(decoder, &job, data + size);
    shape[0] = job.header.height, shape[1] = job.header.width, shape[2] = job.header.components;
    release_large_memory(decoder);
    return status;
}
