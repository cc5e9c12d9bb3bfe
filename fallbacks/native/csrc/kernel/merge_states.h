// merge_state: two outputs over disjoint keys, weighted by their LSEs.
#pragma once

#include "numbers.h"

inline void merge_states(const MergeCall& call, Span rows) {
  const Format format = call.v_format;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t token = row / call.heads, head = row % call.heads;
    const double a = load_float(call.s_a_format, call.s_a + call.s_a_strides.offset(0, token, head));
    const double b = load_float(call.s_b_format, call.s_b + call.s_b_strides.offset(0, token, head));
    // Either infinity marks an empty side, whose values may be anything.
    const bool has_a = !std::isinf(a), has_b = !std::isinf(b);
    double lse = has_a ? a : has_b ? b : -kInfinity;
    float weight_a = 1, weight_b = 1;
    if (has_a && has_b) {
      const double ratio = std::exp(-std::abs(a - b) / call.lse_unit);
      lse = std::max(a, b) + std::log1p(ratio) * call.lse_unit;
      weight_a = (a >= b ? 1 : ratio) / (1 + ratio);
      weight_b = (a >= b ? ratio : 1) / (1 + ratio);
    }
    for (int64_t i = 0; i < call.dim; i += kLanes) {
      const int64_t at = i * element_bytes(format), count = call.dim - i;
      Floats merged{};
      if (has_a)
        merged = load_floats(format, call.v_a + call.v_a_strides.offset(0, token, head) + at, count) * weight_a;
      if (has_b)
        merged += load_floats(format, call.v_b + call.v_b_strides.offset(0, token, head) + at, count) * weight_b;
      store_floats(format, call.v_merged + call.v_merged_strides.offset(0, token, head) + at, merged, count);
    }
    store_floats(call.s_merged_format, call.s_merged + call.s_merged_strides.offset(0, token, head), splat(lse), 1);
  }
}
