// Widens FP8 to bfloat16, which holds it exactly.
#pragma once

#include "numbers.h"

constexpr int64_t kVectorBytes = sizeof(Floats);

inline uint16_t bfloat16_of(Format stored, uint32_t code) {
  return ((Words)decode(Words{} + code, small_float(stored)))[0] >> 16;
}

#ifdef ATTN_HAL_HAS_BYTE_LOOKUP
// A normal code's bfloat16 is its own bits, shifted and rebiased. The 8 lowest and 8 highest magnitudes take in every
// subnormal, infinity and NaN, and for those a table says which bits to flip.
template <Format Stored>
class Fp8Widener {
 public:
  Fp8Widener() {
    Bytes edges{};
    for (int i = 0; i < kVectorBytes; ++i) {
      edges[i] = (i % 16 - 8) & 0x7f;
      high_by_nibble_[i] = bfloat16_of(Stored, i % 16 << 4 | 8) >> 8;
    }
    low_flips_ = normal_low(edges), high_flips_ = normal_high(edges);
    for (int i = 0; i < kVectorBytes; ++i) {
      low_flips_[i] ^= bfloat16_of(Stored, edges[i]);
      high_flips_[i] ^= bfloat16_of(Stored, edges[i]) >> 8;
    }
  }

  // Writes two vectors. The codes are `in_interleaving_order`.
  ATTN_HAL_INLINE void widen(Bytes codes, void* to) const {
    const Bytes edge = ((codes + 8) & 0x7f) + 0x70;  // Below 128 for those 16 alone.
    Bytes low = normal_low(codes) ^ look_up(low_flips_, edge), high = normal_high(codes) ^ look_up(high_flips_, edge);
    if constexpr (kType.negative_zero_is_nan) {
      low |= (Bytes)(codes == 0x80);
      high |= (Bytes)(codes == 0x80);
    }
    store_interleaved(to, low, high);
  }

 private:
  static constexpr SmallFloat kType = small_float(Stored);
  static constexpr int kRebias = 127 - kType.bias, kUp = 7 - kType.mantissa_bits, kDown = 8 - kUp;
  static constexpr uint8_t kCarry = kRebias % 2 << kType.mantissa_bits;

  ATTN_HAL_INLINE static Bytes normal_low(Bytes codes) {
    return (Bytes)((BytePairs)(codes + kCarry) << kUp) & uint8_t{0xff >> kUp << kUp};
  }

  ATTN_HAL_INLINE Bytes normal_high(Bytes codes) const {
    if constexpr (Stored == Format::e4m3fn) return look_up(high_by_nibble_, (Bytes)((BytePairs)codes >> 4) & 15);
    const Bytes exponent = (Bytes)((BytePairs)((codes & 0x7f) + kCarry) >> kDown) & uint8_t{0xff >> kDown};
    return (exponent + uint8_t{kRebias / 2}) | (codes & 0x80);
  }

  Bytes high_by_nibble_{}, low_flips_{}, high_flips_{};
};
#else
ATTN_HAL_INLINE Bytes in_interleaving_order(Bytes bytes) { return bytes; }

template <Format Stored>
struct Fp8Widener {
  ATTN_HAL_INLINE void widen(Bytes codes, void* to) const {
    ATTN_HAL_UNROLL
    for (int i = 0; i < kVectorBytes; i += kLanes) {
      const Floats values = load_floats(Stored, reinterpret_cast<const char*>(&codes) + i);
      store_shorts(static_cast<uint16_t*>(to) + i, (Words)values >> 16);
    }
  }
};
#endif

#ifdef ATTN_HAL_HAS_BIT_MATRICES
// In the commonest type, each bit of a normal code's bfloat16 is one bit of the code, or its opposite.
template <>
class Fp8Widener<Format::e4m3fn> {
 public:
  Fp8Widener() {
    for (int i = 0; i < kVectorBytes; ++i) {
      const uint16_t edge = bfloat16_of(Format::e4m3fn, i < 8 ? i : 64 + i);
      edge_low_[i] = edge, edge_high_[i] = edge >> 8;
    }
  }

  ATTN_HAL_INLINE void widen(Bytes codes, void* to) const {
    // A matrix's bytes pick the code's bit for each of the result's, from the lowest of those down.
    const __m512i bytes = (__m512i)codes;
    const __m512i low = _mm512_gf2p8affine_epi64_epi8(bytes, _mm512_set1_epi64(0x0000000001020408), 0);
    const __m512i high = _mm512_gf2p8affine_epi64_epi8(bytes, _mm512_set1_epi64(0x1020404040404000), 0x3c);
    const __mmask64 edge = _mm512_testn_epi8_mask((__m512i)(codes + 8), _mm512_set1_epi8(0x70));
    store_interleaved(to, (Bytes)_mm512_mask_permutexvar_epi8(low, edge, bytes, (__m512i)edge_low_),
                      (Bytes)_mm512_mask_permutexvar_epi8(high, edge, bytes, (__m512i)edge_high_) | (codes & 0x80));
  }

 private:
  Bytes edge_low_{}, edge_high_{};
};
#endif

template <Format Stored>
ATTN_HAL_INLINE Fp8Widener<Stored> fp8_widener() {
  static const Fp8Widener<Stored> widener;
  return widener;
}
