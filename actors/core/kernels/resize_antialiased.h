// What the two ways of Pillow's resize share.
#pragma once

#include "kernel.h"

enum { BITS = 22, HALF = 1 << (BITS - 1) };

typedef struct {
    int before, after;  // the sides of the whole input and the whole result
    int origin, given;  // the part of the input that is at hand
    int start, wanted;  // the part of the result to make
    int reach;          // of the filter: 1 is bilinear, 2 bicubic and 3 Lanczos
    int taps;           // the most that a pixel has, as a multiple of four
    int *first, *count, *weights;
} Axis;

// The passes with AVX-512's dot products of bytes, from weighed axes whose pixels have at most so
// many taps. False if it has done nothing.
bool resize_by_dot_products(Image from, Image to, Axis lines, Axis columns, int taps_across,
                            bool down_first);
