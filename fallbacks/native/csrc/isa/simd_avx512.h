// What the vector extension can't say well, for AVX-512.
#pragma once

constexpr int kLanes = 16, kRegisters = 32;
#define ATTN_HAL_HAS_MASKED_LOADS
#define ATTN_HAL_HAS_BYTE_LOOKUP

#include "vector_types.h"

ATTN_HAL_INLINE Floats load_first_bytes(const void* from, int64_t count) {
  return (Floats)_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, from);
}

ATTN_HAL_INLINE Words load_shorts(const void* from) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from)); }

ATTN_HAL_INLINE Words load_bytes(const void* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }

ATTN_HAL_INLINE void store_shorts(void* to, Words words) { store(to, _mm512_cvtepi32_epi16((__m512i)words)); }

ATTN_HAL_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

ATTN_HAL_INLINE void store_halves(void* to, Floats values) {
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

ATTN_HAL_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

ATTN_HAL_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }

ATTN_HAL_INLINE bool any_above(Floats values, float limit) {
  return _mm512_cmp_ps_mask(values, splat(limit), _CMP_GT_OQ);
}

// Within each 128 bits first, then among them.
ATTN_HAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  __m512i quads[kLanes];
  ATTN_HAL_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const __m512i r0 = (__m512i)rows[i], r1 = (__m512i)rows[i + 1], r2 = (__m512i)rows[i + 2],
                  r3 = (__m512i)rows[i + 3];
    const __m512i a = _mm512_unpacklo_epi32(r0, r1), b = _mm512_unpackhi_epi32(r0, r1);
    const __m512i c = _mm512_unpacklo_epi32(r2, r3), d = _mm512_unpackhi_epi32(r2, r3);
    quads[i] = _mm512_unpacklo_epi64(a, c);
    quads[i + 1] = _mm512_unpackhi_epi64(a, c);
    quads[i + 2] = _mm512_unpacklo_epi64(b, d);
    quads[i + 3] = _mm512_unpackhi_epi64(b, d);
  }
  ATTN_HAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const __m512i a = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0x44);
    const __m512i b = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0xee);
    const __m512i c = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0x44);
    const __m512i d = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0xee);
    rows[i] = (Floats)_mm512_shuffle_i32x4(a, c, 0x88);
    rows[i + 4] = (Floats)_mm512_shuffle_i32x4(a, c, 0xdd);
    rows[i + 8] = (Floats)_mm512_shuffle_i32x4(b, d, 0x88);
    rows[i + 12] = (Floats)_mm512_shuffle_i32x4(b, d, 0xdd);
  }
}

ATTN_HAL_INLINE Quad lane_sums(Floats a, Floats b, Floats c, Floats d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// simd_avx2.h says what these three do.
ATTN_HAL_INLINE Bytes look_up(Bytes table, Bytes index) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

ATTN_HAL_INLINE Bytes in_interleaving_order(Bytes bytes) {
  return (Bytes)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)bytes);
}

ATTN_HAL_INLINE void store_interleaved(void* to, Bytes low, Bytes high) {
  store(to, _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
  store(static_cast<__m512i*>(to) + 1, _mm512_unpackhi_epi8((__m512i)low, (__m512i)high));
}
