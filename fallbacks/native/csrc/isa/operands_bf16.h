// Operands in bfloat16, two to a word. operands_float.h says what each function is for.
#pragma once

#include "../kernel/numbers.h"

constexpr Format kOperandFormat = Format::bf16;
constexpr int64_t kPerWord = 2;

ATTN_HAL_INLINE Floats broadcast_word(const float* word) { return (Floats)_mm512_set1_epi32(load<int32_t>(word)); }

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

ATTN_HAL_INLINE Floats load_operands(Format /*bf16*/, const char* from) { return load(from); }

// The two bytes of the bfloat16 for each FP8 code without its sign.
struct alignas(64) Fp8Table {
  uint8_t low[128], high[128];

  explicit Fp8Table(Format format) {
    for (int code = 0; code < 128; ++code) {
      const uint32_t bits = ((Words)decode(Words{} + code, small_float(format)))[0];
      low[code] = bits >> 16;
      high[code] = bits >> 24;
    }
  }
};

template <Format Stored>
void convert_rows_of(const char* const* tokens, int64_t offset, int64_t rows, int64_t dim, float* to, int64_t stride) {
  static const Fp8Table table(Stored);
  const __m512i low0 = load<__m512i>(table.low), low1 = load<__m512i>(table.low + 64);
  const __m512i high0 = load<__m512i>(table.high), high1 = load<__m512i>(table.high + 64);
  const __m512i sign = _mm512_set1_epi8(-128), unpack_order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const char* const from = tokens[row] + offset;
    for (int64_t i = 0; i < dim; i += 64) {
      const int64_t left = dim - i;
      __m512i codes = left >= 64 ? load<__m512i>(from + i) : _mm512_maskz_loadu_epi8((1ull << left) - 1, from + i);
      codes = _mm512_permutexvar_epi64(unpack_order, codes);
      __m512i low = _mm512_permutex2var_epi8(low0, codes, low1);
      __m512i high = _mm512_permutex2var_epi8(high0, codes, high1) | (codes & sign);
      if constexpr (small_float(Stored).negative_zero_is_nan) {
        const __mmask64 nan = _mm512_cmpeq_epi8_mask(codes, sign);
        low = _mm512_mask_set1_epi8(low, nan, -1);
        high = _mm512_mask_set1_epi8(high, nan, -1);
      }
      store(to + i / 2, _mm512_unpacklo_epi8(low, high));
      if (left > 32) store(to + i / 2 + kLanes, _mm512_unpackhi_epi8(low, high));
    }
  }
}

template <>
inline void convert_rows_of<Format::bf16>(const char* const* tokens, int64_t offset, int64_t rows, int64_t dim,
                                          float* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, to += stride) {
    const char* const from = tokens[row] + offset;
    int64_t i = 0;
    for (; i + 32 <= dim; i += 32) store(to + i / 2, load(from + 2 * i));
    if (i < dim) store(to + i / 2, _mm512_maskz_loadu_epi16((1u << (dim - i)) - 1, from + 2 * i));
  }
}

ATTN_HAL_INLINE Floats scale_operands(Floats operands, float factor) {
  const Floats first = (Floats)(load_shorts(&operands) << 16);
  const Floats second = (Floats)((Words)_mm512_cvtepu16_epi32(_mm512_extracti64x4_epi64((__m512i)operands, 1)) << 16);
  return (Floats)_mm512_cvtne2ps_pbh(second * factor, first * factor);
}

// The cheap interleave works within 128 bits, so the panels take turns at four columns each.
ATTN_HAL_INLINE void load_value_word(Format /*bf16*/, const char* const* tokens, int64_t offset, Floats* pair) {
  const __m512i even = load<__m512i>(tokens[0] + offset), odd = load<__m512i>(tokens[1] + offset);
  pair[0] = (Floats)_mm512_unpacklo_epi16(even, odd);
  pair[1] = (Floats)_mm512_unpackhi_epi16(even, odd);
}

ATTN_HAL_INLINE void restore_columns(float* sums) {
  const __m512i first = load<__m512i>(sums), second = load<__m512i>(sums + kLanes);
  store(sums, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), second));
  store(sums + kLanes, _mm512_permutex2var_epi64(first, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), second));
}

// Within 4e-6, which is for the LSE's sake: the weights themselves are rounded to bfloat16.
ATTN_HAL_INLINE Floats weight_of(Floats exponent) {
  const Floats f = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps((((f * 0.0134266922f + 0.0522424616f) * f + 0.241280213f) * f + 0.693044841f) * f + 1, exponent);
}

ATTN_HAL_INLINE void store_weights(float* to, Floats first, Floats second) {
  store(to, _mm512_cvtne2ps_pbh(second, first));
}
