// The exported functions of sparse_calls.h, and the top-k, which needs no vectors of ours.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <vector>

#include "engine.h"
#include "runtime.h"
#include "sequences.h"
#include "sparse_calls.h"

namespace attn_hal {
namespace {

constexpr int64_t kTaskRows = 2048, kTaskKeys = 4096;  // Rows are tokens × heads, and their operands stay in L2.

// Calls `work(item, scratch)` for each item, on torch's threads.
template <class Work>
Status for_each_item(const Pool& pool, int64_t threads, int64_t items, int64_t scratch_bytes, const Work& work) {
  const int64_t workers = std::min(threads, items), stride = round_up(scratch_bytes, 4096);
  thread_local Scratch memory;
  char* const scratch = memory.reserve(workers * stride);
  std::atomic<int64_t> next{0};
  run_workers(pool, workers, [&](int64_t worker) {
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) {
      work(item, scratch + worker * stride);
    }
  });
  return Status::ok;
}

Status fill_logits(const LogitsCall& call) {
  const int64_t together = std::clamp<int64_t>(std::min(kTaskRows / call.heads, call.queries), 1, 64);
  std::vector<LogitsTask> tasks;
  for (int64_t sequence = 0; sequence < call.batch; ++sequence) {
    for (int64_t first = 0; first < call.queries; first += together) {
      const int64_t queries = std::min(together, call.queries - first);
      Span all{call.keys, 0};
      for (int64_t query = first; query < first + queries; ++query) {
        const Span range = key_range(call, sequence, query);
        if (range.size()) all = {std::min(all.begin, range.begin), std::max(all.end, range.end)};
      }
      for (int64_t key = all.begin; key < all.end; key += kTaskKeys) {
        tasks.push_back({sequence, first, queries, key, std::min(key + kTaskKeys, all.end)});
      }
    }
  }
  const Engine& engine = choose_engine(call.isa, Format::bf16);  // Its operands hold e4m3 exactly.
  return for_each_item(call.pool, call.threads, tasks.size(), engine.logits_workspace_bytes(call, together),
                       [&](int64_t task, char* scratch) { engine.fill_logits(call, tasks[task], scratch); });
}

// An integer in the score's order, as a sort has it: the two zeros are equal, and NaN is above infinity.
inline int32_t rank_of(int32_t bits) {
  const int32_t size = bits & INT32_MAX;
  return size > 0x7f800000 ? INT32_MAX : bits < 0 ? -size : size;
}

struct Threshold {
  int32_t rank;
  int64_t ties;  // How many that equal it are among the k.
};

// The kth largest of these ranks, which it overwrites. Going a byte at a time has no branch to mispredict.
Threshold kth_largest(int32_t* ranks, int64_t count, int64_t k) {
  for (int shift = 24; shift >= 0; shift -= 8) {
    const auto digit = [shift](int32_t rank) { return (static_cast<uint32_t>(rank) ^ 0x80000000u) >> shift & 255; };
    int32_t counts[256] = {};
    for (int64_t i = 0; i < count; ++i) ++counts[digit(ranks[i])];
    uint32_t chosen = 255;
    for (; counts[chosen] < k; --chosen) k -= counts[chosen];
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t rank = ranks[i];
      ranks[kept] = rank, kept += digit(rank) == chosen;
    }
    count = kept;
  }
  return {ranks[0], k};
}

// The largest scores of 2k groups are distinct entries, so the kth of those is a floor that few others pass.
int32_t floor_of(const int32_t* scores, int64_t length, int64_t k, int32_t* ranks) {
  const int64_t groups = 2 * k;
  if (length < 2 * groups) return INT32_MIN;
  std::fill_n(ranks, groups, INT32_MIN);
  for (int64_t first = 0; first < length; first += groups) {
    const int64_t count = std::min(groups, length - first);
    for (int64_t i = 0; i < count; ++i) ranks[i] = std::max(ranks[i], rank_of(scores[first + i]));
  }
  return kth_largest(ranks, groups, k).rank;
}

// Finds the k largest of more than k scores, as rising positions. `scratch` has room for thrice `length` + 1.
const int32_t* choose_largest(const int32_t* scores, int64_t length, int64_t k, int32_t* scratch) {
  int32_t *const positions = scratch, *const ranks = scratch + length + 1, *const passed = ranks + length;
  const int32_t floor = floor_of(scores, length, k, ranks);
  for (int64_t i = 0; i < length; ++i) ranks[i] = rank_of(scores[i]);
  int64_t count = 0, chosen = 0;
  for (int64_t i = 0; i < length; ++i) positions[count] = i, count += ranks[i] >= floor;
  for (int64_t i = 0; i < count; ++i) passed[i] = ranks[positions[i]];
  auto [threshold, ties] = kth_largest(passed, count, k);
  for (int64_t i = 0; i < count; ++i) {
    const int32_t position = positions[i];
    const bool tied = ranks[position] == threshold;
    positions[chosen] = position, chosen += (ranks[position] > threshold) | (tied & (ties > 0));
    ties -= tied;
  }
  return positions;
}

void fill_topk_row(const TopkCall& call, int64_t row, int32_t* scratch) {
  const int64_t length = call.lengths[row], owner = call.row_to_batch ? call.row_to_batch[row] : row;
  const int64_t first = row * call.scores_stride + (call.row_starts ? call.row_starts[row] : 0);
  const int32_t* const chosen = length > call.k ? choose_largest(call.scores + first, length, call.k, scratch) : nullptr;
  const int32_t page_size = call.page_size;
  for (int64_t i = 0; i < call.k; ++i) {
    int32_t position = chosen ? chosen[i] : i;
    if (i >= length) {
      position = -1;
    } else if (call.page_table) {
      position = call.page_table[owner * call.table_stride + position / page_size] * page_size + position % page_size;
    } else if (call.offsets) {
      position += call.offsets[row];
    }
    call.out[row * call.out_stride + i * call.out_step] = position;
  }
}

Status fill_topk(const TopkCall& call) {
  if (call.rows == 0 || call.k == 0) return Status::ok;
  const int64_t longest = *std::max_element(call.lengths, call.lengths + call.rows);
  return for_each_item(call.pool, call.threads, call.rows, (3 * longest + 1) * sizeof(int32_t),
                       [&](int64_t row, char* scratch) { fill_topk_row(call, row, reinterpret_cast<int32_t*>(scratch)); });
}

Status gather(const GatherCall& call) {
  const Engine& engine = choose_engine(call.isa, Format::f32);
  return for_each_item(call.pool, call.threads, call.batch * call.queries, 1,
                       [&](int64_t row, char*) { engine.gather_tokens(call, row); });
}

template <class Struct>
Status guarded(Status (*function)(const Struct&), const Struct* call) {
  try {
    return function(*call);
  } catch (const std::exception&) {  // Only allocations throw.
    return Status::out_of_memory;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Status attn_hal_logits(const LogitsCall* call) { return guarded(fill_logits, call); }

Status attn_hal_topk(const TopkCall* call) { return guarded(fill_topk, call); }

Status attn_hal_gather(const GatherCall* call) { return guarded(gather, call); }
}
#pragma GCC visibility pop

}  // namespace attn_hal
