// Finds the sequences whose page tables begin with the same pages, so that those are read once for them all.
#pragma once

#include <cstdint>
#include <vector>

#include "call.h"
#include "sequences.h"

namespace attn_hal {

// Keys that every query of `members` consecutive sequences sees, in the same pages.
struct Prefix {
  const Sequence* first;
  int64_t members;
  Span keys;
};

// Reorders the sequences so that those that share lie together, and sets their `shared_keys`. Prefixes nest: some
// members of one may go on together in another, which begins where it ends.
std::vector<Prefix> find_prefixes(const Call& call, std::vector<Sequence>& sequences);

}  // namespace attn_hal
