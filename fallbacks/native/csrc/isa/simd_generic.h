// What the vector extension can't say well, for four lanes on any CPU.
#pragma once

constexpr int kLanes = 4, kRegisters = 16;

#include "vector_types.h"

typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t FourBytes __attribute__((vector_size(kLanes)));

ATTN_HAL_INLINE Words load_shorts(const void* from) { return __builtin_convertvector(load<Shorts>(from), Words); }

ATTN_HAL_INLINE Words load_bytes(const void* from) {
  return __builtin_convertvector(__builtin_convertvector(load<FourBytes>(from), Shorts), Words);
}

ATTN_HAL_INLINE void store_shorts(void* to, Words words) { store(to, __builtin_convertvector(words, Shorts)); }

ATTN_HAL_INLINE Floats load_halves(const void* from) { return decode(load_shorts(from), small_float(Format::f16)); }

ATTN_HAL_INLINE void store_halves(void* to, Floats values) {
  const Words bits = (Words)values & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  // Floats from 0.5 to 1 are spaced like subnormal halves, so the addition does the rounding.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words codes = magnitude < 0x1p-14f ? subnormal : normal;
  codes = magnitude >= 65520.0f ? Words{} + 0x7c00 : codes;
  codes = magnitude != magnitude ? Words{} + 0x7e00 : codes;
  store_shorts(to, codes | ((Words)values >> 16 & 0x8000));
}

// `b` where either is NaN.
ATTN_HAL_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

ATTN_HAL_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

ATTN_HAL_INLINE bool any_above(Floats values, float limit) {
  const Ints above = values > limit;
  return above[0] | above[1] | above[2] | above[3];
}

ATTN_HAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  for (int round = 0; round < 2; ++round) {
    const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Floats{a[0], c[0], a[1], c[1]};
    rows[1] = Floats{a[2], c[2], a[3], c[3]};
    rows[2] = Floats{b[0], d[0], b[1], d[1]};
    rows[3] = Floats{b[2], d[2], b[3], d[3]};
  }
}

// The sum of the lanes of each of four vectors.
ATTN_HAL_INLINE Quad lane_sums(Floats a, Floats b, Floats c, Floats d) {
  Floats rows[] = {a, b, c, d};
  transpose(rows);
  return (rows[0] + rows[1]) + (rows[2] + rows[3]);
}
