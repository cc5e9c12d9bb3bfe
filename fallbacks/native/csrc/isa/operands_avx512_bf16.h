// The rest of operands_bf16.h, on AVX-512.
#pragma once

#include "operands_bf16.h"
#include "tile_config.h"

// Tests name a header here that models the instructions in software.
#ifdef ATTN_HAL_INSTRUCTION_MODEL
#include ATTN_HAL_INSTRUCTION_MODEL
#else
#include "bf16_instructions.h"
#endif

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return (Floats)_mm512_set1_epi32(load<int32_t>(word)); }

// The cheap interleave works within 128 bits, so the panels take turns at four columns each.
ATTN_HAL_INLINE void load_value_word(Format /*bf16*/, const char* const* tokens, int64_t offset, Floats* pair) {
  const __m512i even = load<__m512i>(tokens[0] + offset), odd = load<__m512i>(tokens[1] + offset);
  pair[0] = (Floats)_mm512_unpacklo_epi16(even, odd);
  pair[1] = (Floats)_mm512_unpackhi_epi16(even, odd);
}

ATTN_HAL_INLINE void store_columns(Format /*bf16*/, const Floats* pair, Format /*bf16*/, char* to, int64_t count) {
  const __m512i rounded = (__m512i)round_to_bf16(pair[0], pair[1]);
  const __m512i columns = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), rounded);
  count >= kStep ? store(to, columns) : _mm512_mask_storeu_epi16(to, (1u << count) - 1, columns);
}

// Within 4e-6, which is for the LSE's sake: p itself is rounded to bfloat16.
ATTN_HAL_INLINE Floats p_of(Floats exponent) {
  const Floats f = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats power = (((f * 0.0134266922f + 0.0522424616f) * f + 0.241280213f) * f + 0.693044841f) * f + 1;
  return _mm512_scalef_ps(power, exponent);
}

ATTN_HAL_INLINE void store_operands(float* to, Floats first, Floats second) { store(to, round_to_bf16(first, second)); }
