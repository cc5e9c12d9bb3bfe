// What the vector extension can't say well, for NEON.
#pragma once

constexpr int kLanes = 4, kRegisters = 32;
#define ATTN_HAL_HAS_BYTE_LOOKUP
#define ATTN_HAL_HAS_LANE_PRODUCTS

#include "vector_types.h"

ATTN_HAL_INLINE Words load_shorts(const void* from) { return (Words)vmovl_u16(load<uint16x4_t>(from)); }

ATTN_HAL_INLINE Words load_bytes(const void* from) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}

ATTN_HAL_INLINE void store_shorts(void* to, Words words) { store(to, vmovn_u32((uint32x4_t)words)); }

ATTN_HAL_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

ATTN_HAL_INLINE void store_halves(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

// `b` where either is NaN, which neither of NEON's own kinds of maximum gives.
ATTN_HAL_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

ATTN_HAL_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

ATTN_HAL_INLINE bool any_above(Floats values, float limit) { return vmaxvq_u32(vcgtq_f32(values, splat(limit))); }

ATTN_HAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Floats a = vzip1q_f32(rows[0], rows[2]), b = vzip1q_f32(rows[1], rows[3]);
  const Floats c = vzip2q_f32(rows[0], rows[2]), d = vzip2q_f32(rows[1], rows[3]);
  rows[0] = vzip1q_f32(a, b), rows[1] = vzip2q_f32(a, b), rows[2] = vzip1q_f32(c, d), rows[3] = vzip2q_f32(c, d);
}

ATTN_HAL_INLINE Quad lane_sums(Floats a, Floats b, Floats c, Floats d) {
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

// simd_avx2.h says what these three do.
ATTN_HAL_INLINE Bytes look_up(Bytes table, Bytes index) {
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)(index & 0x8f));
}

ATTN_HAL_INLINE Bytes in_interleaving_order(Bytes bytes) { return bytes; }

ATTN_HAL_INLINE void store_interleaved(void* to, Bytes low, Bytes high) {
  store(to, vzip1q_u8((uint8x16_t)low, (uint8x16_t)high));
  store(static_cast<Bytes*>(to) + 1, vzip2q_u8((uint8x16_t)low, (uint8x16_t)high));
}
