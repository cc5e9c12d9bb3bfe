// Operands in float32, one to a word.
#pragma once

#include "../kernel/numbers.h"

constexpr Format kOperandFormat = Format::f32;
constexpr int64_t kPerWord = 1;

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return splat(*word); }

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// A vector of operands, from a format that converts as it loads.
ATTN_HAL_INLINE Floats load_operands(Format format, const char* from) { return load_floats(format, from); }

template <Format Stored>
void convert_as(const char* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats(Stored, from + i * element_bytes(Stored)));
  if (i < count) store(to + i, load_floats(Stored, from + i * element_bytes(Stored), count - i));
}

// Writes whole vectors, padded with 0.
inline void convert(Format format, const char* from, int64_t count, float* to) {
  switch (format) {
    case Format::f32: return convert_as<Format::f32>(from, count, to);
    case Format::bf16: return convert_as<Format::bf16>(from, count, to);
    case Format::f16: return convert_as<Format::f16>(from, count, to);
    case Format::e4m3fnuz: return convert_as<Format::e4m3fnuz>(from, count, to);
    case Format::e5m2: return convert_as<Format::e5m2>(from, count, to);
    case Format::e5m2fnuz: return convert_as<Format::e5m2fnuz>(from, count, to);
    default: return convert_as<Format::e4m3fn>(from, count, to);
  }
}

ATTN_HAL_INLINE Floats scale_operands(Floats operands, float factor) { return operands * factor; }

// One word of depth for `kStep` value columns, as a row of each of two panels.
ATTN_HAL_INLINE void pack_value_word(Format format, const char* const* rows, int64_t offset, float* first,
                                     float* second) {
  store(first, load_floats(format, rows[0] + offset));
  store(second, load_floats(format, rows[0] + offset + kLanes * element_bytes(format)));
}

// Undoes any reordering of columns by `pack_value_word`.
ATTN_HAL_INLINE void restore_columns(float* /*sums*/) {}

ATTN_HAL_INLINE Floats weight_of(Floats exponent) {
  const PowerOfTwo power = power_of_two(exponent);
  return power.whole * power.excess + power.whole;
}

ATTN_HAL_INLINE void store_weights(float* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}
