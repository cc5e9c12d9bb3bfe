// The matrix product that gives both scores and weighted values.
#pragma once

#include "lookahead.h"
#include "numbers.h"

// result = left × right, or += with `accumulate`. Depths and strides count 32-bit words, each of which holds one
// float32 or two consecutive bfloat16 values.
struct Product {
  const float* left;
  int64_t left_stride;
  float* result;
  int64_t result_stride;
  int64_t rows;     // At most `kBlockRows`.
  int64_t columns;  // A multiple of `kStep`.
  int64_t depth;    // A multiple of `kLanes`.
  bool accumulate;
};

// A right operand in panels of `kLanes` columns, each [depth][kLanes].
struct Panels {
  const float* words;
  int64_t stride;

  Panels at(int64_t word, int64_t column) const { return {words + column / kLanes * stride + word * kLanes, stride}; }

  // Loads one word of depth, and moves on to the next.
  template <int Vectors>
  ATTN_HAL_INLINE void next(Floats (&across)[Vectors]) {
    ATTN_HAL_UNROLL
    for (int v = 0; v < Vectors; ++v) across[v] = load(words + v * stride);
    words += kLanes;
  }
};
