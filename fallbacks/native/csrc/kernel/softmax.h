// Turns a row's raw scores into p, the unnormalised probabilities, one tile at a time.
#pragma once

#include "lookahead.h"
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

  // Whether the scores must go through `rewrite`.
  bool rewrites() const { return rewrites_; }

  ATTN_HAL_INLINE void rewrite(float* scores, const float* qv_scores, int64_t count) const {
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

  // The keys in `by_all` need no mask in any row of the block. With the same bounds for each row, the loops are
  // foreseen.
  static ATTN_HAL_INLINE void apply_mask(float* scores, int32_t count, Span visible, Span by_all) {
    const auto clamped = [count](int64_t key) -> int32_t { return std::clamp<int64_t>(key, 0, count); };
    const int32_t begin = clamped(visible.begin);
    const uint32_t size = std::max(clamped(visible.end) - begin, 0);
    const auto hide = [&](int32_t at) {
      const Ints keys = load<Ints>(kLaneNumbers) + (at - begin);
      store(scores + at, (Words)keys < size ? load(scores + at) : splat(-kInfinity));
    };
    for (int32_t at = 0, end = clamped(by_all.begin); at < end; at += kLanes) hide(at);
    for (int32_t at = clamped(by_all.end) / kLanes * kLanes; at < count; at += kLanes) hide(at);
  }

  // Turns a block's scores into p. That is relative to `row_max`, the highest score when it was last raised. Most
  // tiles need not raise it, so p is computed at once, and again in the rare case that it came out too large.
  // `before_rescaling` must bring the block's `acc` up to date.
  template <class Callback>
  void online_softmax(const Workspace& space, int64_t slot, int64_t rows, Span keys, Lookahead& lookahead,
                      const Callback& before_rescaling) const {
    const int64_t score_stride = space.score_stride, p_stride = space.p_stride, count = keys.size();
    const float *const scores = space.scores + keys.begin, factor = to_exponent_;
    float *const p = space.p + keys.begin / kPerWord, *const row_maxes = space.row_maxes + slot;
    Floats* const row_sums = space.row_sums + slot;
    const auto raise = [&](int64_t row) ATTN_HAL_INLINE_LAMBDA {
      before_rescaling();
      float* const acc = space.acc + (slot + row) * space.acc_stride;
      raise_row_max(scores + row * score_stride, count, {row_maxes + row, row_sums + row, acc, space.columns});
    };
    // A pass of its own, so that no row's p waits for its maximum.
    for (int64_t row = 0; row < rows; ++row) {
      if (row_maxes[row] == -kInfinity) {
        row_maxes[row] = lane_max(lane_maxes(scores + row * score_stride, count));
      } else if (exact_row_max_) {
        raise(row);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      const auto store_row = [&]() ATTN_HAL_INLINE_LAMBDA {
        const float row_max = row_maxes[row] > -kInfinity ? row_maxes[row] : 0;
        return store_p(scores + row * score_stride, count, row_max, factor, p + row * p_stride);
      };
      Floats sum = store_row();
      if (__builtin_expect(any_above(sum, kLargestSum), false)) raise(row), sum = store_row();
      row_sums[row] += sum;
      lookahead.spend(10 * count / kLanes);
    }
  }

 private:
  static constexpr int32_t kLaneNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static constexpr float kLargestSum = 256;  // Of one lane's p in one tile.

  // NaN is passed over.
  static ATTN_HAL_INLINE Floats lane_maxes(const float* scores, int64_t count) {
    Floats first = splat(-kInfinity), second = first;
    for (int64_t i = 0; i < count; i += kStep) {
      first = maximum(load(scores + i), first);
      second = maximum(load(scores + i + kLanes), second);
    }
    return maximum(first, second);
  }

  // Raises a finite `row_max` to the highest of these scores, and scales down what the row has summed so far.
  void raise_row_max(const float* scores, int64_t count, const RunningRow& row) const {
    const Floats maxes = lane_maxes(scores, count);
    if (!any_above(maxes, *row.row_max)) return;
    const float new_max = lane_max(maxes);
    const Floats alpha = p_of(splat((*row.row_max - new_max) * to_exponent_));
    *row.row_sum *= alpha;
    for (int64_t i = 0; i < row.columns; i += kLanes) store(row.acc + i, load(row.acc + i) * alpha);
    *row.row_max = new_max;
  }

  // Returns the sum of p, lane by lane.
  static ATTN_HAL_INLINE Floats store_p(const float* scores, int64_t count, float row_max, float factor, float* p) {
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
