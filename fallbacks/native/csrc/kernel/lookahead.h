// Prefetches what the next tile reads a little at a time while this one is computed.
//
// The hardware can't guess the next page, and a burst of prefetches stalls the core as loads would. So every loop of
// the kernel reports roughly the cycles it spends, and the lines are spread over as many as the tile is likely to take.
#pragma once

class Lookahead {
 public:
  // Several distant tokens are fetched side by side, since the hardware then runs ahead in each of their pages.
  static constexpr int64_t kStreams = 8;

  bool keeps_tiles_awake = false;  // It speeds up narrow tasks on AMX, and slows wide ones.

  // Queues the bytes from `begin` up to `end` after each token's address. The list is padded to a multiple of
  // `kStreams`.
  void add(const char* const* tokens, int64_t count, int64_t begin, int64_t end) {
    parts_[queued_++] = {tokens, ceil_div(count, kStreams), begin, end};
    bursts_ += ceil_div(count, kStreams) * ceil_div(end - begin, kBurstBytes);
  }

  // `work` is a guess at the tile's cycles, which is corrected by how the last guess turned out.
  void start(int64_t work) {
    if (work_ > 0 && spent_ > 0) cycles_per_work_ = static_cast<float>(spent_) / work_;
    interval_ = work * cycles_per_work_ / (bursts_ + 1);
    work_ = work, spent_ = due_ = bursts_ = begun_ = 0;
    next_part();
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
    while (due_ < spent_) fetch();
  }

  void finish() {
    while (due_ != kNever) fetch();
  }

 private:
  static constexpr int64_t kBurstBytes = 2 * kCacheLine, kNever = INT64_MAX;

  struct Part {
    const char* const* tokens;
    int64_t stream_tokens, begin, end;
  };

  __attribute__((noinline)) void next_part() {
    if (begun_ == queued_) {
      due_ = kNever, queued_ = 0;
      return;
    }
    part_ = parts_[begun_++];
    tokens_left_ = part_.stream_tokens, offset_ = part_.begin;
  }

  ATTN_HAL_INLINE void fetch() {
    const int64_t offset = std::min(offset_, part_.end - 1 - (kBurstBytes - kCacheLine));  // The last stays in the row.
    ATTN_HAL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uintptr_t at = reinterpret_cast<uintptr_t>(part_.tokens[stream * part_.stream_tokens]) + offset;
      ATTN_HAL_UNROLL
      for (int64_t line = 0; line < kBurstBytes; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(at + line), 0, /*into L2*/ 2);
      }
    }
    due_ += interval_;
    if ((offset_ += kBurstBytes) < part_.end) return;
    offset_ = part_.begin, ++part_.tokens;
    if (--tokens_left_ == 0) next_part();
  }

  int64_t spent_ = 0, due_ = kNever, interval_ = 0, tokens_left_ = 0, offset_ = 0;
  Part part_{}, parts_[5];  // q, qv, K, V and the output.
  int64_t queued_ = 0, begun_ = 0, bursts_ = 0, work_ = 0;
  float cycles_per_work_ = 1;
};
