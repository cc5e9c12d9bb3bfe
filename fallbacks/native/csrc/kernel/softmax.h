// Turns a row's raw scores into p, the unnormalised probabilities, one tile at a time.
#pragma once

#include "numbers.h"
#include "workspace.h"

inline float descale_at(const char* descales, const Strides& strides, int64_t batch, int64_t kv_head) {
  return descales ? load<float>(descales + strides.offset(batch, 0, kv_head)) : 1;
}

// What the online softmax keeps for one row.
struct RunningRow {
  float* row_max;
  Floats* row_sum;
  float* acc;
  int64_t columns;
};

// How the raw scores of one KV head become logits. Usually that is one positive factor, which the exponential absorbs.
class Softmax {
 public:
  Softmax(const Call& call, int64_t batch, int64_t kv_head) : softcap_(call.softcap) {
    const double scale = call.scale * descale_at(call.q_descale, call.q_descale_strides, batch, kv_head);
    const double qv_factor = scale * descale_at(call.v_descale, call.v_descale_strides, batch, kv_head);
    const double factor =
        call.dim > 0 ? scale * descale_at(call.k_descale, call.k_descale_strides, batch, kv_head) : qv_factor;
    two_parts_ = call.dim > 0 && call.dim_qv > 0 && factor != qv_factor;
    rewrites_ = two_parts_ || call.softcap > 0 || call.alibi_slopes || !(factor > 1e-30);
    const double cap = call.softcap > 0 ? call.softcap : 1;
    factor_ = factor / cap;
    qv_factor_ = qv_factor / cap;
    unit_ = rewrites_ ? 1 : factor;
    to_exponent_ = unit_ * kLog2E;
    exact_row_max_ = call.max_logits;
  }

  // Whether q·k and qv·v have different factors, and so must be computed apart.
  bool two_parts() const { return two_parts_; }

  // The logit for a score of 1, as `online_softmax` sees scores.
  double unit() const { return unit_; }

  ATTN_HAL_INLINE void rewrite(float* scores, const float* qv_scores, int64_t count) const {
    if (!rewrites_) return;
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats logits = load(scores + i) * factor_;
      if (two_parts_) logits += load(qv_scores + i) * qv_factor_;
      store(scores + i, softcap_ > 0 ? tanh_of(logits) * softcap_ : logits);
    }
  }

  // After `rewrite`. `position` is the query's, counted from the first of these keys.
  static ATTN_HAL_INLINE void add_alibi(float* scores, int64_t count, float slope, int64_t position) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Ints ahead = load<Ints>(kLaneNumbers) + static_cast<int32_t>(i - position);
      store(scores + i, load(scores + i) - __builtin_convertvector(ahead < 0 ? -ahead : ahead, Floats) * slope);
    }
  }

  static ATTN_HAL_INLINE void apply_mask(float* scores, int64_t count, Span visible) {
    if (visible.begin <= 0 && visible.end >= count) return;
    const int32_t begin = std::clamp<int64_t>(visible.begin, 0, count),
                  end = std::clamp<int64_t>(visible.end, 0, count);
    const auto hide = [&](int32_t at) {
      const Ints keys = load<Ints>(kLaneNumbers) + at;
      store(scores + at, (Words)(keys - begin) < static_cast<uint32_t>(std::max(end - begin, 0)) ? load(scores + at)
                                                                                                 : splat(-kInfinity));
    };
    for (int32_t at = 0; at < begin; at += kLanes) hide(at);
    for (int32_t at = end / kLanes * kLanes; at < count; at += kLanes) hide(at);
  }

  // p is relative to `row_max`, the highest score when it was last raised. Most tiles need not raise it, so p is
  // computed at once, and again in the rare case that it came out too large.
  ATTN_HAL_INLINE void online_softmax(const float* scores, int64_t count, const RunningRow& row, float* p) const {
    const bool optimistic = !exact_row_max_ && *row.row_max > -kInfinity;
    Floats sum{};
    if (optimistic) sum = store_p(scores, count, *row.row_max, p);
    if (!optimistic || any_above(sum, kLargestSum)) {
      raise_row_max(scores, count, row);
      sum = store_p(scores, count, *row.row_max > -kInfinity ? *row.row_max : 0, p);
    }
    *row.row_sum += sum;
  }

 private:
  static constexpr int32_t kLaneNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static constexpr float kLargestSum = 256;  // Of one lane's p in one tile.

  // Raises `row_max` to the highest of these scores, and scales down what the row has summed so far.
  ATTN_HAL_INLINE void raise_row_max(const float* scores, int64_t count, const RunningRow& row) const {
    Floats first = splat(-kInfinity), second = first;
    for (int64_t i = 0; i < count; i += kStep) {
      first = maximum(load(scores + i), first);
      second = maximum(load(scores + i + kLanes), second);
    }
    const Floats lane_maxes = maximum(first, second);
    if (!any_above(lane_maxes, *row.row_max)) return;
    const float new_max = lane_max(lane_maxes);
    if (*row.row_max > -kInfinity) {
      const Floats alpha = p_of(splat((*row.row_max - new_max) * to_exponent_));
      *row.row_sum *= alpha;
      for (int64_t i = 0; i < row.columns; i += kLanes) store(row.acc + i, load(row.acc + i) * alpha);
    }
    *row.row_max = new_max;
  }

  // Returns the sum of p, lane by lane.
  ATTN_HAL_INLINE Floats store_p(const float* scores, int64_t count, float row_max, float* p) const {
    const float factor = to_exponent_;
    Floats sum{};
    for (int64_t i = 0; i < count; i += kStep, p += kStep / kPerWord) {
      const Floats first = p_of((load(scores + i) - row_max) * factor);
      const Floats second = p_of((load(scores + i + kLanes) - row_max) * factor);
      store_operands(p, first, second);
      sum += first + second;
    }
    return sum;
  }

  bool two_parts_, rewrites_;
  bool exact_row_max_;  // `max_logits` is read off `row_max`.
  float softcap_, factor_, qv_factor_, to_exponent_;
  double unit_;
};
