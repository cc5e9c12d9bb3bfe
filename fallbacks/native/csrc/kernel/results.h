// From a row's sums to the caller's tensors, directly or through the records of several splits.
#pragma once

#include "numbers.h"
#include "softmax.h"

// The row's weights are exp(logit - peak), and add up to `total`.
struct RowSummary {
  double peak, total;
};

// `head` and `row` count from the first of `rows`.
inline void write_row(const Call& call, const Rows& rows, int64_t head, int64_t row, RowSummary summary,
                      const float* sums) {
  const int64_t batch = rows.sequence->batch, kv_head = rows.first_head + head, group = call.group();
  const int64_t query = rows.sequence->first_query + (rows.first + row) / group;
  const int64_t q_head = kv_head * group + (rows.first + row) % group;
  const bool empty = summary.total == 0;
  double factor = descale_at(call.v_descale, call.v_descale_strides, batch, kv_head) / summary.total;
  double lse = call.flash_mla ? kInfinity : -kInfinity;
  if (!empty && (call.lse || call.sinks)) lse = summary.peak + std::log(summary.total);
  if (call.sinks) {
    const double sink = load_float(call.sinks_format, call.sinks + q_head * element_bytes(call.sinks_format));
    factor /= 1 + std::exp(sink - lse);
    if (!call.flash_mla) lse = empty ? sink : std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
  }
  char* const out = call.out + call.out_strides.offset(batch, query, q_head);
  const Format format = call.out_format;
  const Floats factors = splat(factor);
  for (int64_t i = 0, dim = call.dim_v; i < dim; i += kLanes) {
    store_floats(format, out + i * element_bytes(format), empty ? Floats{} : load(sums + i) * factors, dim - i);
  }
  const int64_t offset = call.lse_strides.offset(batch, query, q_head);
  if (call.lse) store<float>(call.lse + offset, lse * call.lse_unit);
  if (call.max_logits) store<float>(call.max_logits + offset, summary.peak * call.lse_unit);
}

inline float* record_sums(char* record) { return reinterpret_cast<float*>(record + kCacheLine); }

// Adds the splits up in their own order, so the bits don't depend on which finished first.
inline void combine(const Call& call, const Combine& job, char* partials) {
  const int64_t stride = job.rows.heads * job.rows.count * record_bytes(call), columns = round_up(call.dim_v, kLanes);
  for (int64_t index = job.records.begin; index < job.records.end; ++index) {
    char* const first = partials + job.partial_offset + index * record_bytes(call);
    RowSummary whole{-kInfinity, 0};
    for (int64_t split = 0; split < job.splits; ++split) {
      whole.peak = std::max(whole.peak, load<RowSummary>(first + split * stride).peak);
      for (int64_t byte = kCacheLine; byte < record_bytes(call); byte += kCacheLine) {
        __builtin_prefetch(first + split * stride + byte, 0, 2);
      }
    }
    float* const sums = record_sums(first);
    for (int64_t split = 0; split < job.splits; ++split) {
      const auto part = load<RowSummary>(first + split * stride);
      const float weight = part.peak == whole.peak ? 1 : std::exp(part.peak - whole.peak);
      whole.total += weight * part.total;
      const float* const part_sums = record_sums(first + split * stride);
      for (int64_t i = 0; i < columns; i += kLanes) {
        store(sums + i, load(part_sums + i) * weight + (split > 0 ? load(sums + i) : Floats{}));
      }
    }
    write_row(call, job.rows, index / job.rows.count, index % job.rows.count, whole, sums);
  }
}
