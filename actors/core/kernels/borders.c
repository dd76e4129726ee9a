// A border of one colour.
#include "kernel.h"

// Arguments: the rows above, the columns to the left, and the colour.
KERNEL(pad) {
    int top = (int)arguments[0];
    size_t before = 3 * (size_t)arguments[1], own = 3 * (size_t)from.width, all = 3 * (size_t)to.width;
    uint8_t *fill;
    if (!SHARE(work, PART(fill, all))) return false;
    for (size_t at = 0; at < all; at += 3)
        for (int c = 0; c < 3; c++) fill[at + c] = (uint8_t)arguments[2 + c];
    for (int y = 0; y < to.height; y++) {
        uint8_t *out = row_of(to, y);
        if (y < top || y >= top + from.height) {
            memcpy(out, fill, all);
            continue;
        }
        memcpy(out, fill, before);
        memcpy(out + before, row_of(from, y - top), own);
        memcpy(out + before + own, fill, all - before - own);
    }
    return true;
}
