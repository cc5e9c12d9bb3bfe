// From a row's accumulator to the caller's tensors, directly or through the records of several splits.
#pragma once

#include "numbers.h"
#include "softmax.h"

// The row's p is exp(logit - row_max), and adds up to `row_sum`.
struct RowSummary {
  double row_max, row_sum;
};

// `first_member` is the KV head's first query head. This and `merge_record` are compiled once, so that they round alike
// for every caller.
__attribute__((noinline)) inline void write_row(const Call& call, const Row& row, int64_t kv_head, int64_t first_member,
                                                RowSummary summary, const float* acc) {
  const int64_t batch = row.sequence->batch, q_head = first_member + row.member;
  const bool empty = summary.row_sum == 0;
  double total = summary.row_sum, lse = call.empty_lse;
  if (call.lse && !empty) lse = summary.row_max + std::log(total);
  if (call.sinks) {
    const double sink = load_float(call.sinks_format, call.sinks + q_head * element_bytes(call.sinks_format));
    total += std::exp(sink - summary.row_max);
    if (call.lse && call.sinks_in_lse) {
      lse = empty ? sink : std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
    }
  }
  const double factor = descale_at(call.v_descale, call.v_descale_strides, batch, kv_head) / total;
  char* const out = call.out + row.offset(call.out_strides, first_member);
  const Format format = call.out_format, values = staged_format(call.kv_format);
  const Floats factors = splat(factor);
  for (int64_t i = 0, dim = call.dim_v; i < dim; i += kStep) {
    Floats pair[2] = {};
    if (!empty) pair[0] = load(acc + i) * factors, pair[1] = load(acc + i + kLanes) * factors;
    store_columns(values, pair, format, out + i * element_bytes(format), dim - i);
  }
  if (!call.lse && !call.max_logits) return;
  const int64_t offset = row.offset(call.lse_strides, first_member);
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
  for (int64_t i = 0, columns = round_up(call.dim_v, kStep); i < columns; i += kLanes) {
    store(merged + i, load(merged + i) * alpha + load(acc + i) * beta);
  }
}

// Merges the parts in their own order, so the bits don't depend on which finished first.
inline void combine(const Call& call, const Schedule& schedule, const Combine& job, char* partials) {
  const auto for_each_record = [&](int64_t index, const auto& use) {
    for (int64_t at = job.sources.begin; at < job.sources.end; ++at) {
      const Source& source = schedule.sources[at];
      const Split& split = schedule.splits[source.split];
      const int64_t kv_head = index / job.rows.count, row = source.first_row + index % job.rows.count;
      for (int64_t part = 0; part < split.parts; ++part) use(partials + record_offset(call, split, part, kv_head, row));
    }
  };
  // Other cores wrote them.
  for (int64_t index = job.records.begin; index < job.records.end; ++index) {
    for_each_record(index, [bytes = record_bytes(call)](const char* record) {
      for (int64_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(record + byte, 0, 2);
    });
  }
  for (int64_t index = job.records.begin; index < job.records.end; ++index) {
    char* first = nullptr;
    for_each_record(index, [&](char* record) {
      if (first) return merge_record(call, first, load<RowSummary>(record), record_acc(record));
      first = record;
    });
    const int64_t kv_head = index / job.rows.count;
    write_row(call, Row::at(call, job.rows.sequence, job.rows.first + index % job.rows.count), kv_head,
              kv_head * call.group(), load<RowSummary>(first), record_acc(first));
  }
}
