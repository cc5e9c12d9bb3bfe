// What the vector extension can't say well, for AVX2.
#pragma once

constexpr int kLanes = 8, kRegisters = 16;
#define ATTN_HAL_HAS_BYTE_LOOKUP

#include "vector_types.h"

ATTN_HAL_INLINE Words load_shorts(const void* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }

ATTN_HAL_INLINE Words load_bytes(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

ATTN_HAL_INLINE void store_shorts(void* to, Words words) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words), _mm256_extracti128_si256((__m256i)words, 1)));
}

ATTN_HAL_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

ATTN_HAL_INLINE void store_halves(void* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

ATTN_HAL_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

ATTN_HAL_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }

ATTN_HAL_INLINE bool any_above(Floats values, float limit) { return _mm256_movemask_ps((__m256)(values > limit)); }

ATTN_HAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats quads[kLanes];
  ATTN_HAL_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const __m256 a = _mm256_unpacklo_ps(rows[i], rows[i + 1]), c = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const __m256 b = _mm256_unpackhi_ps(rows[i], rows[i + 1]), d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(a, c, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(a, c, 0xee);
    quads[i + 2] = _mm256_shuffle_ps(b, d, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(b, d, 0xee);
  }
  ATTN_HAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

ATTN_HAL_INLINE Quad lane_sums(Floats a, Floats b, Floats c, Floats d) {
  const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// The table has 16 entries, repeated across the vector. An index counts modulo 16, and gives 0 from 128 up.
ATTN_HAL_INLINE Bytes look_up(Bytes table, Bytes index) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

// After this, `store_interleaved` writes in the order that the bytes first had.
ATTN_HAL_INLINE Bytes in_interleaving_order(Bytes bytes) { return bytes; }

// Interleaving works within 128 bits. Storing those apart costs less than moving them across the vector.
ATTN_HAL_INLINE void store_interleaved(void* to, Bytes low, Bytes high) {
  __m128i* const quarters = static_cast<__m128i*>(to);
  _mm256_storeu2_m128i(quarters + 2, quarters, _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
  _mm256_storeu2_m128i(quarters + 3, quarters + 1, _mm256_unpackhi_epi8((__m256i)low, (__m256i)high));
}
