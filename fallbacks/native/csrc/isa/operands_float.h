// Operands in float32, one to a word.
#pragma once

#include "../kernel/numbers.h"

constexpr Format kOperandFormat = Format::f32;
constexpr int64_t kPerWord = 1;

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return splat(*word); }

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

#ifdef ATTN_HAL_HAS_LANE_PRODUCTS
// One of `words` times each of `b`.
template <int Lane>
ATTN_HAL_INLINE Floats multiply_add_lane(Floats words, Floats b, Floats sum) {
  return vfmaq_laneq_f32(sum, b, words, Lane);
}
#endif

// Widens a vector of `kStep` bfloat16 values. It is cheapest to part the even ones from the odd.
ATTN_HAL_INLINE void split_words(Floats words, Floats* operands) {
  operands[0] = (Floats)((Words)words << 16);
  operands[1] = (Floats)((Words)words & 0xffff0000);
}

// `kStep` values, as `kStepVectors` vectors of operands.
ATTN_HAL_INLINE void load_step(Format format, const char* from, Floats* operands) {
  if (format == Format::bf16) return split_words(load(from), operands);
  operands[0] = load_floats(format, from);
  operands[1] = load_floats(format, from + kLanes * element_bytes(format));
}

// Puts a step of operands in the order that `load_step` gives for this format.
ATTN_HAL_INLINE void reorder_depth(Format format, float* operands) {
  if (format != Format::bf16) return;
  float given[kStep];
  std::memcpy(given, operands, sizeof given);
  for (int i = 0; i < kLanes; ++i) operands[i] = given[2 * i], operands[kLanes + i] = given[2 * i + 1];
}

// One word of depth for `kStep` value columns.
ATTN_HAL_INLINE void load_value_word(Format format, const char* const* tokens, int64_t offset, Floats* pair) {
  load_step(format, tokens[0] + offset, pair);
}

// Writes no more than `count` columns of a step, and undoes their reordering by `load_value_word`.
ATTN_HAL_INLINE void store_columns(Format values, const Floats* pair, Format format, char* to, int64_t count) {
  float columns[kStep];
  std::memcpy(columns, pair, sizeof columns);
  for (int i = 0; values == Format::bf16 && i < kLanes; ++i)
    columns[2 * i] = pair[0][i], columns[2 * i + 1] = pair[1][i];
  store_floats(format, to, load(columns), count);
  if (count > kLanes) store_floats(format, to + kLanes * element_bytes(format), load(columns + kLanes), count - kLanes);
}

ATTN_HAL_INLINE Floats p_of(Floats exponent) { return power_of_two(exponent).value(); }

ATTN_HAL_INLINE void store_operands(float* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}
