// A row's bits depend on where its softmax's steps and its splits begin, and on nothing else decided here. In an
// invariant call those are fixed positions in the sequence, and it makes no difference whether one task takes all its
// segments or one each.
#include "schedule.h"

#include <algorithm>
#include <cmath>

namespace attn_hal {
namespace {

// Up to this many rows per KV head, a task's time goes on reading the cache and not on arithmetic.
constexpr int64_t kNarrowRows = 32;
constexpr int64_t kMinWideRows = 128;
// These two keep a task's working set in L2.
constexpr int64_t kRowStateBytes = 512 << 10;
constexpr int64_t kTileBytes = 256 << 10;
// What a task of several heads prefetches at a time.
constexpr int64_t kFetchBytes = 128 << 10;
// Every part of a split writes a record for each row, which must stay small beside the keys that it reads.
constexpr int64_t kMinSplitKeys = 64, kMinSplitKeysPerRow = 4;
// Parts are multiples of the commonest page, within which AMX reads keys in place.
constexpr int64_t kSplitKeysStep = 16;
// Fetching a key and copying it into a panel costs about as much as this many rows of arithmetic on it.
constexpr double kKeyCostInRows = 32;
// Likewise for loading a query and writing its result.
constexpr double kRowCostInKeys = 64;
// A few microseconds: less is not worth waking a thread for.
constexpr double kMinTaskCost = 1 << 20;
// Tasks are cut in rounds of one for each thread, and a round takes most of the work that is left. So they begin large,
// which is cheap, and end small, which evens out the threads.
constexpr double kRoundOfWorkLeft = 0.72, kLeastRoundOfAllWork = 0.08;
constexpr int64_t kCombineBytes = 32 << 10;

class Scheduler {
 public:
  Scheduler(const Call& call, const std::vector<Sequence>& sequences)
      : call_(call), sequences_(sequences), group_(call.group()), width_(call.dim + call.dim_qv + call.dim_v) {}

  Schedule run(const std::vector<Prefix>& prefixes) {
    struct Job {
      const Prefix* prefix;
      const Sequence* sequence;
      double cost;
    };
    std::vector<Job> jobs;
    jobs.reserve(prefixes.size() + sequences_.size());
    for (const Prefix& prefix : prefixes) {
      jobs.push_back({&prefix, nullptr, cost(prefix.keys.size(), rows_of(prefix), call_.kv_heads)});
    }
    for (const Sequence& sequence : sequences_) {
      if (sequence.queries == 0) continue;
      const int64_t rows = sequence.queries * group_;
      jobs.push_back({nullptr, &sequence, cost(own_keys(sequence, rows / 2, 1).size(), rows, call_.kv_heads)});
    }
    for (const Job& job : jobs) total_cost_ += job.cost;
    cost_left_ = total_cost_;
    begin_round();
    shared_sources_.resize(prefixes.empty() ? 0 : sequences_.size());
    schedule_.tasks.reserve(jobs.size() + 4 * call_.threads);
    sort_dearest_first(jobs);
    for (const Job& job : jobs) job.prefix ? add_prefix(*job.prefix) : add_sequence(*job.sequence);
    for (const auto& [rows, split] : to_combine_) add_combines(rows, split);
    sort_dearest_first(schedule_.tasks);
    return std::move(schedule_);
  }

 private:
  template <class Item>
  static void sort_dearest_first(std::vector<Item>& items) {
    const auto dearer = [](const Item& a, const Item& b) { return a.cost > b.cost; };
    if (!std::is_sorted(items.begin(), items.end(), dearer)) std::stable_sort(items.begin(), items.end(), dearer);
  }

  double cost(int64_t keys, int64_t rows, int64_t heads) const {
    return (keys * (rows + kKeyCostInRows) + rows * kRowCostInKeys) * heads * width_;
  }

  int64_t rows_of(const Prefix& prefix) const {
    int64_t queries = 0;
    for (int64_t member = 0; member < prefix.members; ++member) queries += prefix.first[member].queries;
    return queries * group_;
  }

  Span own_keys(const Sequence& sequence, int64_t first_row, int64_t rows) const {
    return {std::max(visible_keys(call_, sequence, first_row / group_).begin, sequence.shared_keys),
            visible_keys(call_, sequence, (first_row + rows - 1) / group_).end};
  }

  // Sets the most that each of the next tasks should cost, one for each thread.
  void begin_round() {
    const double round = std::max(kRoundOfWorkLeft * cost_left_, kLeastRoundOfAllWork * total_cost_);
    share_ = call_.threads == 1 ? HUGE_VAL : std::max(round / call_.threads, kMinTaskCost);
    round_left_ = share_ * call_.threads;
  }

  int64_t row_limit() const {
    const int64_t row_state = 2 * (call_.dim + call_.dim_qv) + 4 * call_.dim_v;
    return std::clamp<int64_t>(kRowStateBytes / row_state / kBlockRows * kBlockRows, kBlockRows, kMaxRows);
  }

  // How many of these rows the next task takes, if each has so many keys.
  int64_t rows_per_task(int64_t rows, int64_t keys) const {
    const auto evenly = [rows](int64_t limit) { return round_up(ceil_div(rows, ceil_div(rows, limit)), kBlockRows); };
    int64_t size = std::min(evenly(row_limit()), rows);
    while (size > kMinWideRows && cost(keys, size, 1) > share_) {
      size = evenly(std::max(round_up(size / 2, kBlockRows), kMinWideRows));
    }
    return size;
  }

  int64_t head_bytes() const { return row_bytes(call_.kv_format, call_.dim) + row_bytes(call_.kv_format, call_.dim_v); }

  int64_t tile_keys(bool narrow) const {
    // Sparse rows are all alike, so they need no fixed steps.
    if (narrow && call_.invariant && !call_.sparse()) return kInvariantStepKeys;
    // Fewer keys leave room for more of their heads.
    const bool crowded = call_.kv_heads > 1 && kNarrowTileKeys * call_.kv_heads * head_bytes() > kFetchBytes;
    if (narrow) return crowded ? kNarrowTileKeys / 2 : kNarrowTileKeys;
    return std::clamp<int64_t>(kTileBytes / (2 * width_) / 64 * 64, 128, kMaxTileKeys);
  }

  static int64_t least_keys(int64_t rows) { return std::max(kMinSplitKeys, kMinSplitKeysPerRow * rows); }

  // Where a token's heads lie side by side, a task with few rows takes many of them and so reads memory in long runs.
  int64_t adjacent_heads(int64_t rows, int64_t keys, int64_t tile) const {
    if (std::max(call_.k_strides.head, call_.v_strides.head) > head_bytes()) return 1;
    // Long runs matter more than a small tile, and an invariant call can't take fewer keys.
    const int64_t fetched = (call_.invariant ? 2 : 1) * kFetchBytes / (std::clamp<int64_t>(keys, 1, tile) * head_bytes());
    const int64_t fitting = std::max<int64_t>(std::min(fetched, row_limit() / stored_rows(rows)), 1);
    int64_t heads = ceil_div(call_.kv_heads, ceil_div(call_.kv_heads, fitting));
    // It takes fewer if even its shortest part would be too dear. A narrow one may be half of a thread's work.
    const int64_t part_keys = std::min(keys, call_.invariant ? kSegmentKeys : least_keys(rows));
    const double most = rows > kNarrowRows ? share_ : std::max(total_cost_ / (call_.threads * 1.8), kMinTaskCost);
    while (heads > 1 && call_.threads > 1 && cost(part_keys, rows, heads) > most) heads = ceil_div(heads, 2);
    return heads;
  }

  // The first part of these keys, for tasks of so many rows and heads.
  Span next_part(Span keys, int64_t rows, int64_t heads) const {
    const double parts = cost(keys.size(), rows, heads) / share_;
    if (parts < 1.1) return keys;
    const int64_t size = round_up(std::max<int64_t>(keys.size() / parts, least_keys(rows)), kSplitKeysStep);
    return keys.size() - size < least_keys(rows) / 2 ? keys : Span{keys.begin, keys.begin + size};
  }

  bool splits_into_segments(Span keys, int64_t rows, int64_t heads) const {
    const int64_t records = schedule_.records + (keys.size() / kSegmentKeys + 2) * rows * call_.kv_heads;
    return next_part(keys, rows, heads).end < keys.end && records * record_bytes(call_) <= kMaxPartialBytes;
  }

  // Adds the tasks for these rows of every KV head, and returns their split. With `partial` there is always one.
  int64_t add_tasks(Rows rows, Span keys, bool partial) {
    const bool narrow = std::max(rows.count, rows.sequence->queries * group_) <= kNarrowRows;
    const int64_t tile = tile_keys(narrow), heads = adjacent_heads(rows.count, keys.size(), tile);
    schedule_.max_rows = std::max(schedule_.max_rows, heads * stored_rows(rows.count));
    schedule_.max_heads = std::max(schedule_.max_heads, heads);
    schedule_.max_tile_keys = std::max(schedule_.max_tile_keys, tile);
    const bool segments = call_.invariant && splits_into_segments(keys, rows.count, heads);
    int64_t split = -1, parts = 0;
    do {
      Span part = segments ? segment_from(keys.begin, keys) : keys;
      if (!call_.invariant) part = next_part(keys, rows.count, heads);
      if (partial || part.end < keys.end) split = schedule_.splits.size();
      for (rows.first_head = 0; rows.first_head < call_.kv_heads; rows.first_head += heads) {
        rows.heads = std::min(heads, call_.kv_heads - rows.first_head);
        schedule_.tasks.push_back({rows, part, tile, split, parts, cost(part.size(), rows.count, rows.heads)});
        cost_left_ -= schedule_.tasks.back().cost, round_left_ -= schedule_.tasks.back().cost;
      }
      if (round_left_ < share_ / 2) begin_round();
      keys.begin = part.end, ++parts;
    } while (keys.size() > 0);
    if (split < 0) return split;
    schedule_.splits.push_back({schedule_.records, parts, rows.count, parts * ceil_div(call_.kv_heads, heads)});
    schedule_.records += parts * call_.kv_heads * rows.count;
    return split;
  }

  // From its last rows, which see the most keys. A sequence that shares a prefix has few rows, and they stay together.
  void add_sequence(const Sequence& sequence) {
    const bool shares = sequence.shared_keys > 0;
    for (int64_t end = sequence.queries * group_, first; end > 0; end = first) {
      first = shares ? 0 : end - rows_per_task(end, own_keys(sequence, end - 1, 1).size());
      const Rows rows{&sequence, 0, call_.kv_heads, first, end - first};
      const int64_t split = add_tasks(rows, own_keys(sequence, first, rows.count), shares);
      if (split >= 0) to_combine_.emplace_back(rows, split);
    }
  }

  void add_prefix(const Prefix& prefix) {
    const Sequence* first = prefix.first;
    for (int64_t left = rows_of(prefix), rows; left > 0; left -= rows) {
      const int64_t limit = rows_per_task(left, prefix.keys.size()), split = schedule_.splits.size();
      const Sequence* member = first;
      for (rows = 0; rows == 0 || (rows < left && rows + member->queries * group_ <= limit); ++member) {
        shared_sources_[member - sequences_.data()].push_back({split, rows});
        rows += member->queries * group_;
      }
      add_tasks({first, 0, call_.kv_heads, 0, rows}, prefix.keys, true);
      first = member;
    }
  }

  void add_combines(const Rows& rows, int64_t split) {
    std::vector<Source>& sources = schedule_.sources;
    const int64_t first = sources.size(), records = rows.heads * rows.count;
    sources.push_back({split, 0});
    if (rows.sequence->shared_keys > 0) {
      const std::vector<Source>& shared = shared_sources_[rows.sequence - sequences_.data()];
      sources.insert(sources.end(), shared.begin(), shared.end());
    }
    const Span all{first, static_cast<int64_t>(sources.size())};
    int64_t parts = 0;
    for (int64_t source = all.begin; source < all.end; ++source) parts += schedule_.splits[sources[source].split].parts;
    const int64_t step = ceil_div(kCombineBytes, parts * record_bytes(call_));
    for (int64_t record = 0; record < records; record += step) {
      schedule_.combines.push_back({rows, {record, std::min(record + step, records)}, all});
    }
  }

  const Call& call_;
  const std::vector<Sequence>& sequences_;
  const int64_t group_;
  const int64_t width_;  // Multiply-adds for one row and one key.
  double total_cost_ = 0, cost_left_ = 0, share_ = 0, round_left_ = 0;
  std::vector<std::vector<Source>> shared_sources_;   // For each sequence, its rows in its prefixes' splits.
  std::vector<std::pair<Rows, int64_t>> to_combine_;  // A sequence's rows, and the split of their own keys.
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Call& call, const std::vector<Sequence>& sequences, const std::vector<Prefix>& prefixes) {
  return Scheduler(call, sequences).run(prefixes);
}

}  // namespace attn_hal
