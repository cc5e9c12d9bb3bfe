// How numbers are stored, and the small integer helpers that every part shares.
#pragma once

#include <cstdint>
#include <limits>

#include "call.h"

namespace attn_hal {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kLog2E = 1.4426950408889634;
constexpr int64_t kCacheLine = 64;

// The sparse FP8 token: 512 e4m3 values, a float32 scale for each 128 of them, then 64 bfloat16 values.
constexpr int64_t kPackedLatent = 512, kPackedScaleGroup = 128, kPackedRope = 64;
constexpr int64_t kPackedRopeOffset = 528, kPackedTokenBytes = 656;

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

constexpr int64_t element_bytes(Format format) {
  return format == Format::f32 ? 4 : format == Format::bf16 || format == Format::f16 ? 2 : 1;
}

constexpr int64_t row_bytes(Format format, int64_t dim) {
  return format == Format::packed656 ? kPackedTokenBytes : dim * element_bytes(format);
}

// A float of 8 or 16 bits. The codes for infinity and NaN leave out the sign.
struct SmallFloat {
  int bits, mantissa_bits, bias;
  int infinity;  // -1 if there is none.
  int first_nan;
  bool negative_zero_is_nan;
};

constexpr SmallFloat small_float(Format format) {
  switch (format) {
    case Format::f16: return {16, 10, 15, 0x7c00, 0x7c01, false};
    case Format::e4m3fnuz: return {8, 3, 8, -1, 0x80, true};
    case Format::e5m2: return {8, 2, 15, 0x7c, 0x7d, false};
    case Format::e5m2fnuz: return {8, 2, 16, -1, 0x80, true};
    default: return {8, 3, 7, -1, 0x7f, false};
  }
}

}  // namespace attn_hal
