#include "kernel.h"

#include <stdlib.h>

#include "../sanitizer.h"

enum { CACHE_LINE = 64 };

void *buffer_reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->memory);
        buffer->size = round_up(size, CACHE_LINE);
        buffer->memory = aligned_alloc(CACHE_LINE, buffer->size);
    }
    if (!buffer->memory) {
        buffer->size = 0;
        return NULL;
    }
    ASAN_POISON_MEMORY_REGION(buffer->memory, buffer->size);
    ASAN_UNPOISON_MEMORY_REGION(buffer->memory, size);
    return buffer->memory;
}

bool buffer_share(Buffer *buffer, const Part *parts, int count) {
    size_t size = 0;
    for (int i = 0; i < count; i++) size += round_up(parts[i].size + GAP, CACHE_LINE);
    uint8_t *next = buffer_reserve(buffer, size);
    if (!next) return false;
    memset(next, 0, size);
    for (int i = 0; i < count; i++) {
        memcpy(parts[i].pointer, &next, sizeof next);
        ASAN_POISON_MEMORY_REGION(next + parts[i].size, GAP);
        next += round_up(parts[i].size + GAP, CACHE_LINE);
    }
    return true;
}
