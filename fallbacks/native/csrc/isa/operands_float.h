// Operands in float32, one to a word.
#pragma once

#include "../kernel/numbers.h"

constexpr Format kOperandFormat = Format::f32;
constexpr int64_t kPerWord = 1;

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return splat(*word); }

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// A vector of operands, from a format that converts as it loads.
ATTN_HAL_INLINE Floats load_operands(Format format, const char* from) { return load_floats(format, from); }

// Writes whole vectors, padded with 0.
template <Format Stored>
void convert_rows_of(const char* const* tokens, int64_t offset, int64_t rows, int64_t dim, float* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const char* from = tokens[row] + offset;
    int64_t i = 0;
    for (; i + kLanes <= dim; i += kLanes) store(to + i, load_floats(Stored, from + i * element_bytes(Stored)));
    if (i < dim) store(to + i, load_floats(Stored, from + i * element_bytes(Stored), dim - i));
  }
}

ATTN_HAL_INLINE Floats scale_operands(Floats operands, float factor) { return operands * factor; }

// One word of depth for `kStep` value columns.
ATTN_HAL_INLINE void load_value_word(Format format, const char* const* tokens, int64_t offset, Floats* pair) {
  pair[0] = load_floats(format, tokens[0] + offset);
  pair[1] = load_floats(format, tokens[0] + offset + kLanes * element_bytes(format));
}

// Undoes any reordering of columns by `load_value_word`.
ATTN_HAL_INLINE void restore_columns(float* /*sums*/) {}

ATTN_HAL_INLINE Floats weight_of(Floats exponent) {
  const PowerOfTwo power = power_of_two(exponent);
  return power.whole * power.excess + power.whole;
}

ATTN_HAL_INLINE void store_weights(float* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}
