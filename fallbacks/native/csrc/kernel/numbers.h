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

ATTN_HAL_INLINE float lane_max(Floats values) {
  float lanes[kLanes];
  store(lanes, values);
  ATTN_HAL_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
  }
  return lanes[0];
}

ATTN_HAL_INLINE float lane_sum(Floats values) {
  float lanes[kLanes];
  store(lanes, values);
  ATTN_HAL_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// 2^x = whole * (1 + excess), to float32's precision, for x up to 64, where it stops. It is 0 from -127 down.
struct PowerOfTwo {
  Floats whole, excess;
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
