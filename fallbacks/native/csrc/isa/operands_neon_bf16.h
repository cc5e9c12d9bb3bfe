// The rest of operands_bf16.h, on NEON.
#pragma once

#include "operands_bf16.h"

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

template <int Lane>
ATTN_HAL_INLINE Floats multiply_add_lane(Floats words, Floats b, Floats sum) {
  return vbfdotq_laneq_f32(sum, vreinterpretq_bf16_f32(b), vreinterpretq_bf16_f32(words), Lane);
}

ATTN_HAL_INLINE void load_value_word(Format /*bf16*/, const char* const* tokens, int64_t offset, Floats* pair) {
  const uint16x8_t even = load<uint16x8_t>(tokens[0] + offset), odd = load<uint16x8_t>(tokens[1] + offset);
  pair[0] = (Floats)vzip1q_u16(even, odd);
  pair[1] = (Floats)vzip2q_u16(even, odd);
}

ATTN_HAL_INLINE void store_operands(float* to, Floats first, Floats second) {
  store(to, vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second)));
}

ATTN_HAL_INLINE void store_columns(Format /*bf16*/, const Floats* pair, Format /*bf16*/, char* to, int64_t count) {
  float columns[kLanes];
  store_operands(columns, pair[0], pair[1]);
  count >= kStep ? std::memcpy(to, columns, sizeof columns) : std::memcpy(to, columns, 2 * count);
}

ATTN_HAL_INLINE Floats p_of(Floats exponent) { return power_of_two(exponent).value(); }
