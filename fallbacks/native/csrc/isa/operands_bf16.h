// Operands in bfloat16, two to a word. operands_float.h says what each function is for.
#pragma once

#include "../kernel/numbers.h"
#include "tile_config.h"

// Tests name a header here that models the instructions in software.
#ifdef ATTN_HAL_INSTRUCTION_MODEL
#include ATTN_HAL_INSTRUCTION_MODEL
#else
#include "bf16_instructions.h"
#endif

constexpr Format kOperandFormat = Format::bf16;
constexpr int64_t kPerWord = 2;

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return (Floats)_mm512_set1_epi32(load<int32_t>(word)); }

ATTN_HAL_INLINE void split_words(Floats words, Floats* operands) { operands[0] = words; }

ATTN_HAL_INLINE void load_step(Format /*bf16*/, const char* from, Floats* operands) { operands[0] = load(from); }

ATTN_HAL_INLINE void reorder_depth(Format /*bf16*/, float* /*operands*/) {}

// The cheap interleave works within 128 bits, so the panels take turns at four columns each.
ATTN_HAL_INLINE void load_value_word(Format /*bf16*/, const char* const* tokens, int64_t offset, Floats* pair) {
  const __m512i even = load<__m512i>(tokens[0] + offset), odd = load<__m512i>(tokens[1] + offset);
  pair[0] = (Floats)_mm512_unpacklo_epi16(even, odd);
  pair[1] = (Floats)_mm512_unpackhi_epi16(even, odd);
}

ATTN_HAL_INLINE void restore_columns(Format /*bf16*/, float* sums) {
  const __m512i first = load<__m512i>(sums), second = load<__m512i>(sums + kLanes);
  store(sums, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), second));
  store(sums + kLanes, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), second));
}

// Within 4e-6, which is for the LSE's sake: p itself is rounded to bfloat16.
ATTN_HAL_INLINE Floats p_of(Floats exponent) {
  const Floats f = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats power = (((f * 0.0134266922f + 0.0522424616f) * f + 0.241280213f) * f + 0.693044841f) * f + 1;
  return _mm512_scalef_ps(power, exponent);
}

ATTN_HAL_INLINE void store_operands(float* to, Floats first, Floats second) { store(to, round_to_bf16(first, second)); }
