// The one matrix product of the kernel, which gives both scores and weighted values.
#pragma once

#include "lookahead.h"
#include "numbers.h"

// result = left × right, or += with `accumulate`. Depths and strides count 32-bit words, each of which holds one
// float32 or two consecutive bfloat16 values. `right` is in panels of `kLanes` columns, each [depth][kLanes].
struct Product {
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t panel_stride;
  float* result;
  int64_t result_stride;
  int64_t rows;     // At most `kBlockRows`.
  int64_t columns;  // A multiple of `kStep`.
  int64_t depth;    // A multiple of `kLanes`.
  bool accumulate;
};
