// Vectors of `kLanes` 32-bit lanes, in the extension that GCC and Clang share.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef uint16_t BytePairs __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

template <class Value = Floats>
ATTN_HAL_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
ATTN_HAL_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

ATTN_HAL_INLINE Floats splat(float value) { return value - Floats{}; }

// Each lane of `codes` holds one value's bits.
ATTN_HAL_INLINE Floats decode(Words codes, const SmallFloat& type) {
  const uint32_t sign_bit = 1u << (type.bits - 1);
  const Ints magnitude = (Ints)(codes & (sign_bit - 1));
  const Floats normal = (Floats)((magnitude << (23 - type.mantissa_bits)) + ((127 - type.bias) << 23));
  const Floats smallest = (Floats)(Ints{} + ((128 - type.bias - type.mantissa_bits) << 23));
  Floats value = magnitude < (1 << type.mantissa_bits) ? __builtin_convertvector(magnitude, Floats) * smallest : normal;
  if (type.infinity >= 0) value = magnitude == type.infinity ? splat(kInfinity) : value;
  if (type.negative_zero_is_nan) {
    value = codes == sign_bit ? splat(NAN) : value;
  } else {
    value = magnitude >= type.first_nan ? splat(NAN) : value;
  }
  return (Floats)((Words)value | (codes & sign_bit) << (32 - type.bits));
}

#ifndef ATTN_HAL_HAS_MASKED_LOADS
// Reads only `count` bytes. The rest are 0.
ATTN_HAL_INLINE Floats load_first_bytes(const void* from, int64_t count) {
  Floats padded{};
  std::memcpy(&padded, from, count);
  return padded;
}
#endif
