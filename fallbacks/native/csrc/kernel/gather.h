// Decodes the tokens that a query names, from a cache in any format, into plain rows.
#pragma once

#include "numbers.h"

inline float group_scale(Scale type, const char* scales, int64_t group) {
  if (type == Scale::none) return 1;
  if (type == Scale::float32) return load<float>(scales + 4 * group);
  if (type == Scale::e4m3) return load_float(Format::e4m3fn, scales + group);
  const uint32_t exponent = static_cast<uint8_t>(scales[group]);
  const uint32_t bits = exponent << 23 | (exponent == 0 || exponent == 255) << 22;  // 2^-127, and NaN
  return load<float>(&bits);
}

inline void decode_token(const TokenSource& source, int64_t slot, Format format, char* to) {
  const char* const page = source.cache + slot / source.page_size * source.page_stride;
  const char* const data = page + slot % source.page_size * source.data_step;
  const char* const scales = page + source.first_scale + slot % source.page_size * source.scale_step;
  const auto put = [&](Format stored, const char* from, int64_t count, float scale) ATTN_HAL_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats values = load_floats(stored, from + i * element_bytes(stored), count - i) * scale;
      store_floats(format, to + i * element_bytes(format), values, count - i);
    }
    to += count * element_bytes(format);
  };
  for (int64_t group = 0, column = 0; column < source.latent; ++group, column += source.group) {
    const float scale = group_scale(source.scale, scales, group);
    if (!source.is_e2m1) {
      put(source.value_format, data + column * element_bytes(source.value_format), source.group, scale);
      continue;
    }
    constexpr uint8_t kAsE4m3[] = {0x00, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c};
    for (int64_t part = column; part < column + source.group; part += 16) {
      char codes[16];
      for (int i = 0; i < 16; ++i) {
        const int nibble = data[(part + i) / 2] >> i % 2 * 4;
        codes[i] = kAsE4m3[nibble & 7] | (nibble & 8) << 4;
      }
      put(Format::e4m3fn, codes, 16, scale);
    }
  }
  put(source.rope_format, data + source.rope_offset, source.rope, 1);
}

inline void gather_tokens(const GatherCall& call, int64_t row) {
  const int64_t sequence = row / call.queries, first = row * (call.sources[0].topk + call.sources[1].topk);
  int64_t place = first;
  for (const TokenSource& source : call.sources) {
    const int64_t count = source.lengths ? std::clamp<int64_t>(source.lengths[sequence], 0, source.topk) : source.topk;
    for (int64_t i = 0; i < count; ++i, ++place) {
      const int64_t at = source.indices_strides.offset(sequence, row % call.queries, 0) + 4 * i;
      const int32_t slot = load<int32_t>(source.indices + at);
      const bool named = 0 <= slot && slot < source.slots;
      call.slots[place] = named ? place : -1;
      if (named) decode_token(source, slot, call.keys_format, call.keys + place * row_bytes(call.keys_format, call.dim));
    }
  }
  if (row % call.queries == 0) call.lengths[sequence] = place - first;
}
