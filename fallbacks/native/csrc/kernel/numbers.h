// Conversions and elementary functions on vectors of any width.
#pragma once

// Keys and value columns go through the kernel two vectors at a time, and are padded to that.
constexpr int64_t kStep = 2 * kLanes;

ATTN_HAL_INLINE Floats load_floats(Format format, const char* from) {
  switch (format) {
    case Format::f32: return load(from);
    case Format::bf16: return (Floats)(load_shorts(from) << 16);
    case Format::f16: return load_halves(from);
    case Format::e4m3fnuz: return decode(load_bytes(from), small_float(Format::e4m3fnuz));
    case Format::e5m2: return decode(load_bytes(from), small_float(Format::e5m2));
    case Format::e5m2fnuz: return decode(load_bytes(from), small_float(Format::e5m2fnuz));
    default: return decode(load_bytes(from), small_float(Format::e4m3fn));
  }
}

// Reads no more than `count` values. Lanes past them are 0.
ATTN_HAL_INLINE Floats load_floats(Format format, const char* from, int64_t count) {
  if (count >= kLanes) return load_floats(format, from);
  const Floats padded = load_first_bytes(from, count * element_bytes(format));
  return load_floats(format, reinterpret_cast<const char*>(&padded));
}

inline float load_float(Format format, const char* from) {
  return format == Format::f32 ? load<float>(from) : load_floats(format, from, 1)[0];
}

// Writes no more than `count` values, as float32, float16 or bfloat16.
ATTN_HAL_INLINE void store_floats(Format format, char* to, Floats values, int64_t count) {
  char padded[sizeof(Floats)];
  char* const whole = count < kLanes ? padded : to;
  if (format == Format::f32) {
    store(whole, values);
  } else if (format == Format::f16) {
    store_halves(whole, values);
  } else {
    const Words bits = (Words)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_shorts(whole, values == values ? nearest_even : Words{} + 0x7fc0);
  }
  if (count < kLanes) std::memcpy(to, padded, count * element_bytes(format));
}

template <class Operation>
ATTN_HAL_INLINE float fold_lanes(Floats values, const Operation& operation) {
  Quad quads[kLanes / 4];
  ATTN_HAL_UNROLL
  for (int i = 0; i < kLanes; i += 4) quads[i / 4] = Quad{values[i], values[i + 1], values[i + 2], values[i + 3]};
  Quad all = quads[0];
  ATTN_HAL_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) all = operation(all, quads[i]);
  all = operation(all, Quad{all[2], all[3], all[0], all[1]});
  return operation(all, Quad{all[1], all[0], all[3], all[2]})[0];
}

ATTN_HAL_INLINE float lane_max(Floats values) {
  return fold_lanes(values, [](Quad a, Quad b) ATTN_HAL_INLINE_LAMBDA { return a > b ? a : b; });
}

ATTN_HAL_INLINE float lane_sum(Floats values) {
  return fold_lanes(values, [](Quad a, Quad b) ATTN_HAL_INLINE_LAMBDA { return a + b; });
}

// 2^x = whole * (1 + excess), to float32's precision, for x up to 64, where it stops. It is 0 from -127 down.
struct PowerOfTwo {
  Floats whole, excess;

  ATTN_HAL_INLINE Floats value() const { return whole * excess + whole; }
};

ATTN_HAL_INLINE PowerOfTwo power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves the biased exponent in the lowest bits.
  x = maximum(splat(-127), minimum(splat(64), x));
  const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
  const Floats high = ((f * 0.000154035122f + 0.00133907353f) * f + 0.00961823761f) * f + 0.0555035733f;
  return {(Floats)((Words)rounded << 23), ((high * f + 0.240226492f) * f + 0.693147182f) * f};
}

ATTN_HAL_INLINE Floats tanh_of(Floats x) {
  const PowerOfTwo power = power_of_two(x * static_cast<float>(2 * kLog2E));
  const Floats expm1 = power.whole * power.excess + (power.whole - 1);
  return expm1 / (expm1 + 2);
}
