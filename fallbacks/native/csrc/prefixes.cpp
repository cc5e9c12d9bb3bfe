#include "prefixes.h"

#include <algorithm>
#include <bitset>
#include <cstring>

#include "formats.h"
#include "schedule.h"

namespace attn_hal {
namespace {

// With more rows for a KV head, a sequence's time goes on arithmetic, which sharing does not save.
constexpr int64_t kMaxMemberRows = 64;
// Tables are compared in steps of whole pages that hold about this many keys.
constexpr int64_t kStepKeys = 64;
// A prefix leaves a record for each row of each member, which must stay small beside the keys that it saves reading.
constexpr int64_t kMinKeys = 128, kMinKeysPerRow = 8;

class Finder {
 public:
  explicit Finder(const Call& call)
      : call_(call), step_entries_(ceil_div(kStepKeys, call.page_size)), step_keys_(step_entries_ * call.page_size) {}

  std::vector<Prefix> run(std::vector<Sequence>& sequences) {
    branch({sequences.data(), sequences.data() + sequences.size(), 0});
    while (!groups_.empty()) {
      Group group = groups_.back();
      groups_.pop_back();
      const auto goes_on = [&](const Sequence& member) {
        return may_share(member, group.steps) && compare(member, *group.begin, group.steps) == 0;
      };
      while (std::all_of(group.begin, group.end, goes_on)) ++group.steps;
      add_if_worthwhile(group);
      branch(group);
    }
    return std::move(prefixes_);
  }

 private:
  // Sequences that agree on their first `steps`.
  struct Group {
    Sequence *begin, *end;
    int64_t steps;
  };

  int64_t rows_of(const Sequence& sequence) const { return sequence.queries * call_.group(); }

  // Whether each of its queries sees every key up to the end of this step.
  bool may_share(const Sequence& sequence, int64_t step) const {
    return sequence.queries > 0 && sequence.first_key == 0 && rows_of(sequence) <= kMaxMemberRows &&
           visible_keys(call_, sequence, 0).end >= (step + 1) * step_keys_ &&
           visible_keys(call_, sequence, sequence.queries - 1).begin == 0;
  }

  int compare_descales(const char* descales, const Strides& strides, const Sequence& a, const Sequence& b) const {
    for (int64_t head = 0; strides.batch != 0 && head < call_.kv_heads; ++head) {
      const char *const ours = descales + strides.offset(a.batch, 0, head), *const theirs =
                                                                                descales +
                                                                                strides.offset(b.batch, 0, head);
      if (const int order = std::memcmp(ours, theirs, sizeof(float))) return order;
    }
    return 0;
  }

  // Any order will do in which those that may share this step are equal.
  int compare(const Sequence& a, const Sequence& b, int64_t step) const {
    const int64_t entry = step * step_entries_;
    int order = std::memcmp(a.lookup + entry, b.lookup + entry, step_entries_ * sizeof(int32_t));
    if (step > 0) return order;
    if (order == 0) order = compare_descales(call_.q_descale, call_.q_descale_strides, a, b);
    if (order == 0) order = compare_descales(call_.k_descale, call_.k_descale_strides, a, b);
    return order ? order : compare_descales(call_.v_descale, call_.v_descale_strides, a, b);
  }

  // Sorts a group by its next step, and queues the members that still agree.
  void branch(Group group) {
    const int64_t step = group.steps;
    Sequence* const end =
        std::partition(group.begin, group.end, [&](const Sequence& member) { return may_share(member, step); });
    const auto before = [&](const Sequence& a, const Sequence& b) { return compare(a, b, step) < 0; };
    std::sort(group.begin, end, before);
    for (Sequence *first = group.begin, *next; first < end; first = next) {
      next = std::find_if(first + 1, end, [&](const Sequence& other) { return before(*first, other); });
      if (next - first > 1) groups_.push_back({first, next, step + 1});
    }
  }

  // Keys that are passed over here go to the members' longer prefixes, or stay their own.
  void add_if_worthwhile(Group group) {
    const Span keys{group.begin->shared_keys, group.steps * step_keys_};
    const int64_t members = group.end - group.begin;
    int64_t rows = 0;
    for (const Sequence* member = group.begin; member < group.end; ++member) rows += rows_of(*member);
    const int64_t bytes = rows * call_.kv_heads * record_bytes(call_) * (keys.begin == 0 ? 2 : 1);
    if (keys.size() < kMinKeys || keys.size() * (members - 1) < kMinKeysPerRow * rows) return;
    if (record_bytes_ + bytes > kMaxPartialBytes) return;
    record_bytes_ += bytes;
    prefixes_.push_back({group.begin, members, keys});
    for (Sequence* member = group.begin; member < group.end; ++member) member->shared_keys = keys.end;
  }

  const Call& call_;
  const int64_t step_entries_, step_keys_;
  int64_t record_bytes_ = 0;
  std::vector<Group> groups_;
  std::vector<Prefix> prefixes_;
};

// A quick way out for small batches that share nothing, whose calls are short enough for the search to show.
bool first_pages_may_repeat(const std::vector<Sequence>& sequences) {
  std::bitset<1 << 13> seen;
  for (const Sequence& sequence : sequences) {
    if (!sequence.lookup) continue;
    const uint32_t hash = static_cast<uint32_t>(sequence.lookup[0]) * 0x9e3779b1u >> 19;
    if (seen[hash]) return true;
    seen[hash] = true;
  }
  return false;
}

}  // namespace

std::vector<Prefix> find_prefixes(const Call& call, std::vector<Sequence>& sequences) {
  if (!call.shares_prefixes || call.page_size == 0 || !first_pages_may_repeat(sequences)) return {};
  return Finder(call).run(sequences);
}

}  // namespace attn_hal
