// A row's bits depend on where its tiles and splits begin, and on nothing else decided here. In an invariant call those
// are fixed positions in the sequence, and it makes no difference whether one task takes all its segments or one each.
#include "schedule.h"

#include <algorithm>
#include <cmath>

namespace attn_hal {
namespace {

// Up to this many rows per KV head, a task's time goes on reading the cache and not on arithmetic.
constexpr int64_t kNarrowRows = 32;
constexpr int64_t kMinWideRows = 128;
constexpr int64_t kMaxRows = 512;
// These two keep a task's working set in L2.
constexpr int64_t kRowStateBytes = 512 << 10;
constexpr int64_t kTileBytes = 256 << 10;
// What a narrow task prefetches at a time.
constexpr int64_t kNarrowTileBytes = 128 << 10;
constexpr int64_t kMinSplitKeys = 128;
// Fetching a key and copying it into a panel costs about as much as this many rows of arithmetic on it.
constexpr double kKeyCostInRows = 32;
// A few microseconds: less is not worth waking a thread for.
constexpr double kMinTaskCost = 1 << 20;
// Narrow tasks are cheap to split, so there are more of them to even out the threads.
constexpr double kNarrowTasksPerThread = 8;
constexpr double kWideTasksPerThread = 2;
// An invariant call's splits can't grow with the length, so past this its tasks stay whole.
constexpr int64_t kMaxInvariantPartialBytes = 64 << 20;
constexpr int64_t kCombineBytes = 64 << 10;

class Scheduler {
 public:
  explicit Scheduler(const Call& call) : call_(call), width_(call.dim + call.dim_qv + call.dim_v) {}

  Schedule run(const std::vector<Sequence>& sequences) {
    for (const Sequence& sequence : sequences) total_cost_ += cost_of(sequence);
    for (const Sequence& sequence : sequences) {
      if (sequence.queries > 0) add_sequence(sequence);
    }
    std::stable_sort(schedule_.tasks.begin(), schedule_.tasks.end(),
                     [](const Task& a, const Task& b) { return a.cost > b.cost; });
    return std::move(schedule_);
  }

 private:
  double cost(int64_t keys, int64_t rows, int64_t heads) const {
    return static_cast<double>(keys + 1) * (rows + kKeyCostInRows) * heads * width_;
  }

  double cost_of(const Sequence& sequence) const {
    if (sequence.queries == 0) return 0;
    const int64_t keys = visible_keys(call_, sequence, sequence.queries / 2).size();
    return cost(keys, sequence.queries * call_.group(), call_.kv_heads);
  }

  Span keys_of(const Sequence& sequence, int64_t first_row, int64_t rows) const {
    return {visible_keys(call_, sequence, first_row / call_.group()).begin,
            visible_keys(call_, sequence, (first_row + rows - 1) / call_.group()).end};
  }

  // The most that a task should cost, given the whole batch and the threads.
  double fair_share(double tasks_per_thread) const {
    if (call_.threads == 1) return HUGE_VAL;
    return std::max(total_cost_ / (call_.threads * tasks_per_thread), kMinTaskCost);
  }

  int64_t row_limit() const {
    const int64_t row_state = 2 * (call_.dim + call_.dim_qv) + 4 * call_.dim_v;
    return std::clamp<int64_t>(kRowStateBytes / row_state / kBlockRows * kBlockRows, kBlockRows, kMaxRows);
  }

  int64_t rows_per_task(const Sequence& sequence, int64_t rows, double share) const {
    const auto evenly = [rows](int64_t limit) { return round_up(ceil_div(rows, ceil_div(rows, limit)), kBlockRows); };
    int64_t size = std::min(evenly(row_limit()), rows);
    while (size > kMinWideRows && cost(keys_of(sequence, rows - size, size).size(), size, 1) > share) {
      size = evenly(std::max(round_up(size / 2, kBlockRows), kMinWideRows));
    }
    return size;
  }

  int64_t head_bytes() const { return row_bytes(call_.kv_format, call_.dim) + row_bytes(call_.kv_format, call_.dim_v); }

  int64_t tile_keys(bool narrow) const {
    // A row must meet the same tiles whether it is decoded or prefilled. Sparse rows are all alike anyway.
    if (call_.invariant && !call_.sparse()) return kNarrowTileKeys;
    // Fewer keys leave room for more of their heads.
    const bool crowded = call_.kv_heads > 1 && kNarrowTileKeys * call_.kv_heads * head_bytes() > kNarrowTileBytes;
    if (narrow) return crowded ? kNarrowTileKeys / 2 : kNarrowTileKeys;
    return std::clamp<int64_t>(kTileBytes / (2 * width_) / 64 * 64, 128, kMaxTileKeys);
  }

  // Where a token's heads lie side by side, a narrow task takes many of them and so reads memory in long runs.
  int64_t adjacent_heads(int64_t rows, int64_t tile) const {
    if (std::max(call_.k_strides.head, call_.v_strides.head) > head_bytes()) return 1;
    const int64_t fitting = std::min(kNarrowTileBytes / (tile * head_bytes()), row_limit() / stored_rows(rows));
    return ceil_div(call_.kv_heads, ceil_div(call_.kv_heads, std::max<int64_t>(fitting, 1)));
  }

  // The keys of these rows, in about `wanted` parts.
  std::vector<Span> split(Span keys, int64_t rows, int64_t tile, int64_t wanted) const {
    // Every split writes a record for each row, which must stay small beside the keys that it reads.
    const int64_t splits = std::min(wanted, keys.size() / std::max<int64_t>(kMinSplitKeys, 8 * rows));
    if (splits <= 1) return {keys};
    const int64_t size = round_up(ceil_div(keys.size(), splits), tile);
    std::vector<Span> parts;
    for (int64_t begin = keys.begin; begin < keys.end; begin = parts.back().end) {
      parts.push_back(call_.invariant ? segment_from(begin, keys) : Span{begin, std::min(begin + size, keys.end)});
    }
    const int64_t bytes = parts.size() * rows * call_.kv_heads * record_bytes(call_);
    if (call_.invariant && schedule_.partial_bytes + bytes > kMaxInvariantPartialBytes) return {keys};
    return parts;
  }

  void add_sequence(const Sequence& sequence) {
    const int64_t all_rows = sequence.queries * call_.group();
    const bool narrow = all_rows <= kNarrowRows;
    const double share = fair_share(narrow ? kNarrowTasksPerThread : kWideTasksPerThread);
    const int64_t step = rows_per_task(sequence, all_rows, share), tile = tile_keys(narrow);
    for (int64_t first = 0; first < all_rows; first += step) {
      const int64_t rows = std::min(step, all_rows - first);
      const Span keys = keys_of(sequence, first, rows);
      int64_t heads = narrow ? adjacent_heads(rows, tile) : 1;
      const auto wanted = static_cast<int64_t>(std::ceil(cost(keys.size(), rows, heads) / share - 0.05));
      const std::vector<Span> parts = split(keys, rows, tile, wanted);
      const int64_t part_keys = parts[(parts.size() - 1) / 2].size();  // The first and last may be short.
      while (heads > 1 && cost(part_keys, rows, heads) > fair_share(0.9)) heads = ceil_div(heads, 2);
      for (int64_t head = 0; head < call_.kv_heads; head += heads) {
        add_tasks({&sequence, head, std::min(heads, call_.kv_heads - head), first, rows}, parts, tile);
      }
    }
  }

  void add_tasks(const Rows& rows, const std::vector<Span>& parts, int64_t tile) {
    schedule_.max_rows = std::max(schedule_.max_rows, rows.heads * stored_rows(rows.count));
    schedule_.max_heads = std::max(schedule_.max_heads, rows.heads);
    schedule_.max_tile_keys = std::max(schedule_.max_tile_keys, tile);
    const int64_t splits = parts.size();
    if (splits == 1) {
      schedule_.tasks.push_back({rows, parts[0], tile, -1, 0, cost(parts[0].size(), rows.count, rows.heads)});
      return;
    }
    const int64_t group = schedule_.split_groups++, records = rows.heads * rows.count;
    const int64_t step = ceil_div(kCombineBytes, splits * record_bytes(call_));
    for (int64_t record = 0; record < records; record += step) {
      const Span some{record, std::min(record + step, records)};
      schedule_.combines.push_back({rows, some, group, splits, schedule_.partial_bytes});
    }
    for (const Span part : parts) {
      const double part_cost = cost(part.size(), rows.count, rows.heads);
      schedule_.tasks.push_back({rows, part, tile, group, schedule_.partial_bytes, part_cost});
      schedule_.partial_bytes += records * record_bytes(call_);
    }
  }

  const Call& call_;
  const int64_t width_;  // Multiply-adds for one row and one key.
  double total_cost_ = 0;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Call& call, const std::vector<Sequence>& sequences) {
  return Scheduler(call).run(sequences);
}

}  // namespace attn_hal
