// From a row's accumulator to the caller's tensors, directly or through the records of several splits.
#pragma once

#include "numbers.h"
#include "softmax.h"

// The row's p is exp(logit - row_max), and adds up to `row_sum`.
struct RowSummary {
  double row_max, row_sum;
};

// `head` and `row` count from the first of `rows`. This and `merge_record` are compiled once, so that they round alike
// for every caller.
__attribute__((noinline)) inline void write_row(const Call& call, const Rows& rows, int64_t head, int64_t row,
                                                RowSummary summary, const float* acc) {
  const int64_t batch = rows.sequence->batch, kv_head = rows.first_head + head, group = call.group();
  const int64_t query = rows.sequence->first_query + (rows.first + row) / group;
  const int64_t q_head = kv_head * group + (rows.first + row) % group;
  const bool empty = summary.row_sum == 0;
  double factor = descale_at(call.v_descale, call.v_descale_strides, batch, kv_head) / summary.row_sum;
  double lse = call.empty_lse;
  if (!empty && (call.lse || call.sinks)) lse = summary.row_max + std::log(summary.row_sum);
  if (call.sinks) {
    const double sink = load_float(call.sinks_format, call.sinks + q_head * element_bytes(call.sinks_format));
    factor /= 1 + std::exp(sink - lse);
    if (call.sinks_in_lse) lse = empty ? sink : std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
  }
  char* const out = call.out + call.out_strides.offset(batch, query, q_head);
  const Format format = call.out_format;
  const Floats factors = splat(factor);
  for (int64_t i = 0, dim = call.dim_v; i < dim; i += kLanes) {
    store_floats(format, out + i * element_bytes(format), empty ? Floats{} : load(acc + i) * factors, dim - i);
  }
  const int64_t offset = call.lse_strides.offset(batch, query, q_head);
  if (call.lse) store<float>(call.lse + offset, lse * call.lse_unit);
  if (call.max_logits) store<float>(call.max_logits + offset, summary.row_max * call.lse_unit);
}

inline float* record_acc(char* record) { return reinterpret_cast<float*>(record + kCacheLine); }

// Merges a later part of a row's keys into `record`. An empty part changes no bit.
__attribute__((noinline)) inline void merge_record(const Call& call, char* record, RowSummary part, const float* acc) {
  const auto earlier = load<RowSummary>(record);
  const double row_max = std::max(earlier.row_max, part.row_max);
  const auto scale_of = [=](double own_max) -> float { return own_max == row_max ? 1 : std::exp(own_max - row_max); };
  const float alpha = scale_of(earlier.row_max), beta = scale_of(part.row_max);
  store(record, RowSummary{row_max, alpha * earlier.row_sum + beta * part.row_sum});
  float* const merged = record_acc(record);
  for (int64_t i = 0; i < call.dim_v; i += kLanes) store(merged + i, load(merged + i) * alpha + load(acc + i) * beta);
}

// Merges the splits in their own order, so the bits don't depend on which finished first.
inline void combine(const Call& call, const Combine& job, char* partials) {
  const int64_t stride = job.rows.heads * job.rows.count * record_bytes(call);
  for (int64_t index = job.records.begin; index < job.records.end; ++index) {
    char* const first = partials + job.partial_offset + index * record_bytes(call);
    char* const end = first + job.splits * stride;
    for (char* record = first; record < end; record += stride) {
      for (int64_t byte = 0; byte < record_bytes(call); byte += kCacheLine) __builtin_prefetch(record + byte, 0, 2);
    }
    for (char* record = first + stride; record < end; record += stride) {
      merge_record(call, first, load<RowSummary>(record), record_acc(record));
    }
    write_row(call, job.rows, index / job.rows.count, index % job.rows.count, load<RowSummary>(first),
              record_acc(first));
  }
}
