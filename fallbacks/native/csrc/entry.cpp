// The exported functions: check, schedule, and run on torch's threads.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <vector>

#include "call.h"
#include "engine.h"
#include "prefixes.h"
#include "queue.h"
#include "runtime.h"
#include "schedule.h"
#include "sequences.h"

namespace attn_hal {
namespace {

constexpr int64_t kMergeValuesPerTask = 1 << 15;

void blank_queries(const Call& call, int64_t batch, Span queries) {
  const float empty = -kInfinity;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    std::memset(call.out + call.out_strides.offset(batch, query, 0), 0,
                call.heads * row_bytes(call.out_format, call.dim_v));
    for (int64_t head = 0; call.lse && head < call.heads; ++head) {
      std::memcpy(call.lse + call.lse_strides.offset(batch, query, head), &empty, sizeof empty);
    }
  }
}

void blank_unused_queries(const Call& call, const std::vector<Sequence>& sequences) {
  for (const Sequence& sequence : sequences) {
    const int64_t end = sequence.first_query + sequence.queries;
    blank_queries(call, sequence.batch, {end, end + sequence.padding});
  }
  if (call.cu_seqlens_q) {
    blank_queries(call, 0, {0, call.cu_seqlens_q[0]});
    blank_queries(call, 0, {call.cu_seqlens_q[call.batch], call.queries});
  }
}

// A thread turns to the combines once every task is taken. So whatever a combine waits for is already running.
void run(const Call& call, const Schedule& schedule) {
  const Engine& engine = choose_engine(call.isa, call.out_format);
  const int64_t workers = std::min<int64_t>(call.threads, schedule.tasks.size());
  const int64_t workspace_bytes = round_up(engine.workspace_bytes(call, schedule), 4096);
  thread_local Scratch workspace_memory, partial_memory;
  char* const workspaces = workspace_memory.reserve(workers * workspace_bytes);
  char* const partials = partial_memory.reserve(schedule.records * record_bytes(call));
  Queue queue(schedule, workers);
  run_workers(call.pool, workers, [&](int64_t worker) {
    engine.attend(call, schedule, queue, workspaces + worker * workspace_bytes, partials);
    while (const Combine* const combine = queue.take_combine()) {
      for (int64_t source = combine->sources.begin; source < combine->sources.end; ++source) {
        const int64_t split = schedule.sources[source].split;
        wait_until_reaches(queue.tasks_done(split), schedule.splits[split].tasks);
      }
      engine.combine(call, schedule, *combine, partials);
    }
  });
  partial_memory.release_if_above(kMaxPartialBytes);
}

Status attend(const Call& call) {
  std::vector<Sequence> sequences;
  if (!read_sequences(call, sequences)) return Status::bad_index;
  const std::vector<Prefix> prefixes = find_prefixes(call, sequences);
  const Schedule schedule = make_schedule(call, sequences, prefixes);
  if (!schedule.tasks.empty()) run(call, schedule);
  blank_unused_queries(call, sequences);
  return Status::ok;
}

void merge_states(const MergeCall& call) {
  const Engine& engine = choose_engine(call.isa, Format::f32);
  const int64_t rows = call.tokens * call.heads, step = ceil_div(kMergeValuesPerTask, call.dim + 1);
  std::atomic<int64_t> next{0};
  run_workers(call.pool, std::min(call.threads, ceil_div(rows, step)), [&](int64_t) {
    for (int64_t row; (row = next.fetch_add(step, std::memory_order_relaxed)) < rows;) {
      engine.merge_states(call, {row, std::min(row + step, rows)});
    }
  });
}

// The caller's bytes need not be aligned.
template <class Struct>
Struct aligned_copy(const void* bytes) {
  Struct copy;
  std::memcpy(&copy, bytes, sizeof copy);
  return copy;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t attn_hal_abi() { return kAbiVersion << 32 | sizeof(Call) << 16 | sizeof(MergeCall); }

Isa attn_hal_best_isa(Isa cap) { return best_isa(cap); }

Status attn_hal_attend(const void* call) {
  try {
    return attend(aligned_copy<Call>(call));
  } catch (const std::exception&) {  // Only allocations throw.
    return Status::out_of_memory;
  }
}

void attn_hal_merge_states(const void* call) { merge_states(aligned_copy<MergeCall>(call)); }
}
#pragma GCC visibility pop

}  // namespace attn_hal
