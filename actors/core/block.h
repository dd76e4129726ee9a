// Runs a whole block of samples in one call. actors/core/tasks.py writes these structures.
#pragma once

#include "jpeg/jpeg.h"
#include "kernels/kernel.h"

// Steps lie one after the other, each with its arguments.
typedef struct {
    Kernel *kernel;     // NULL crops; the arguments are then top and left
    int height, width;  // of the result
    size_t count;
    double arguments[];
} Step;

typedef enum {
    FROM_JPEG,  // `input` is a file of `size` bytes, and the upright rectangle is to be decoded
    FROM_CHECKED_JPEG,  // the same, of a file that is known to be sound
    FROM_SAME,          // another view of what the task before has decoded
    FROM_PIXELS,        // `input` is RGB of the rectangle's size, in rows `size` bytes apart
} Origin;

typedef struct {
    uint8_t *input;
    size_t size;
    uint8_t *output;
    int origin, orientation, top, left, height, width;
    int views;  // that lie side by side in each pixel of the output
    int steps;
    int done;  // the answer
} Task;

// Each task takes the next of the steps.
EXPORT void block_run(JpegDecoder *decoder, Task *tasks, int count, const Step *steps);
