// Prefetches the next tile of the cache a little at a time while this one is computed.
//
// The hardware can't guess the next page, and a burst of prefetches stalls the core as loads would. So every loop of
// the kernel reports roughly the cycles it spends, and the lines are spread over as many as the last tile took.
#pragma once

class Lookahead {
 public:
  // The bytes from `begin` up to `end` after each token's address.
  struct Part {
    const char* const* tokens;
    int64_t begin, end;
  };

  bool keeps_tiles_awake = false;  // It speeds up narrow tasks on AMX, and slows wide ones.

  // `tokens` is a multiple of `kStep`. Until a tile has been timed, the cycles are taken to be `expected_cycles`.
  void start(Part first, Part second, int64_t tokens, int64_t expected_cycles) {
    part_ = first, later_ = second;
    tokens_ = tokens, stream_tokens_ = tokens / kStreams;
    token_ = 0, offset_ = first.begin;
    const int64_t bursts =
        tokens * (ceil_div(first.end - first.begin, kBurstBytes) + ceil_div(second.end - second.begin, kBurstBytes));
    interval_ = (spent_ > 0 ? spent_ : expected_cycles) * kUnit / (bursts + 1);
    spent_ = 0;
    due_ = bursts > 0 ? 0 : kNever;
  }

  // For vector work, during which no tile holds anything.
  ATTN_HAL_INLINE void spend(int64_t cycles) {
#ifdef ATTN_HAL_HAS_TILES
    if (keeps_tiles_awake) keep_tiles_awake();
#endif
    spend_on_tiles(cycles);
  }

  ATTN_HAL_INLINE void spend_on_tiles(int64_t cycles) {
    spent_ += cycles;
    while (due_ < spent_ * kUnit) fetch();
  }

  void finish() {
    while (due_ != kNever) fetch();
  }

 private:
  static constexpr int64_t kBurstBytes = 4 * kCacheLine, kStreams = 8, kUnit = 16, kNever = INT64_MAX;

  // Several distant tokens take turns, since the hardware then runs ahead in each of their pages.
  ATTN_HAL_INLINE void fetch() {
    const uintptr_t token = reinterpret_cast<uintptr_t>(part_.tokens[token_]);
    ATTN_HAL_UNROLL
    for (int64_t line = 0; line < kBurstBytes; line += kCacheLine) {
      const auto* const at = reinterpret_cast<const char*>(token + offset_ + line);
      if (line == 0 || offset_ + line < part_.end) __builtin_prefetch(at, 0, /*into L2*/ 2);
    }
    due_ += interval_;
    if ((token_ += stream_tokens_) < tokens_) return;
    token_ -= tokens_;
    if ((offset_ += kBurstBytes) < part_.end) return;
    if (++token_ == stream_tokens_) {
      part_ = std::exchange(later_, Part{});
      token_ = 0;
      if (part_.end == part_.begin) due_ = kNever;
    }
    offset_ = part_.begin;
  }

  int64_t spent_ = 0, due_ = kNever, interval_ = 0;
  Part part_{}, later_{};
  int64_t tokens_ = 0, stream_tokens_ = 0, token_ = 0, offset_ = 0;
};
