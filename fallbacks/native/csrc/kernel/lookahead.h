// Prefetches the next tile of the cache a little at a time while this one is computed.
//
// The hardware can't guess the next page, and a burst of prefetches stalls the core as loads would. So every loop of
// the kernel reports roughly the cycles it spends, and the lines are spread over as many as the last tile took.
#pragma once

class Lookahead {
 public:
  void clear() {
    runs_ = next_run_ = 0;
    bytes_ = 0;
    at_ = end_ = 0;
  }

  void add(const char* from, int64_t bytes) {
    const uintptr_t begin = reinterpret_cast<uintptr_t>(from), end = begin + bytes;
    if (runs_ > 0 && run_[runs_ - 1].end == begin) {
      run_[runs_ - 1].end = end;
      bytes_ += bytes;
    } else {
      run_[runs_++] = {begin & -kCacheLine, end};
      bytes_ += round_up(bytes + begin % kCacheLine, kBurstBytes);
    }
  }

  // Until a tile has been timed, the cycles are taken to be `expected_cycles`.
  void start(int64_t expected_cycles) {
    rate_ = bytes_ * kUnit * attn_hal_tune[8] / 100 / (cycles_ > 0 ? cycles_ : expected_cycles) + 1;
    if (attn_hal_tune[7] == 0) runs_ = 0;
    cycles_ = credit_ = 0;
  }

  ATTN_HAL_INLINE void spend(int64_t cycles) {
    cycles_ += cycles;
    credit_ += cycles * rate_;
    if (credit_ >= kBurstBytes * kUnit) {
      fetch(credit_ / (kBurstBytes * kUnit));
      credit_ %= kBurstBytes * kUnit;
    }
  }

  void finish() { if (attn_hal_tune[7]) fetch(INT64_MAX); }

 private:
  static constexpr uint64_t kBurstBytes = 2 * kCacheLine, kUnit = 1024;

  ATTN_HAL_INLINE void fetch(int64_t bursts) {
    uintptr_t at = at_;
    for (; bursts > 0; --bursts, at += kBurstBytes) {
      if (at >= end_) {
        if (next_run_ == runs_) break;
        at = run_[next_run_].begin;
        end_ = run_[next_run_++].end;
      }
      if (attn_hal_tune[7] >= 4) {  // TUNE
        const int m = attn_hal_tune[7];
        if (m == 4 || m == 6) { (void)*(volatile char*)at; (void)*(volatile char*)(at + 64); }
        if (m == 5) (void)*(volatile char*)at;
        if (m == 6 && (at & 4095) < 512) { __builtin_prefetch((char*)at + 4096, 0, 3); __builtin_prefetch((char*)at + 4160, 0, 3); }
        if (m == 7) { __builtin_prefetch((char*)at, 0, 0); __builtin_prefetch((char*)at + 64, 0, 0); }
        if (m == 8) { __builtin_prefetch((char*)at, 0, 1); __builtin_prefetch((char*)at + 64, 0, 1); }
        continue;
      }
      if (attn_hal_tune[7] == 2) {__builtin_prefetch(reinterpret_cast<const char*>(at), 0, 3); __builtin_prefetch(reinterpret_cast<const char*>(at + kCacheLine), 0, 3); continue;}  // TUNE
      __builtin_prefetch(reinterpret_cast<const char*>(at), 0, /*into L2*/ 2);
      if (attn_hal_tune[7] == 3) continue;  // TUNE
      __builtin_prefetch(reinterpret_cast<const char*>(at + kCacheLine), 0, 2);
    }
    at_ = at;
  }

  struct Run {
    uintptr_t begin, end;
  };

  uintptr_t at_ = 0, end_ = 0;
  uint64_t cycles_ = 0, credit_ = 0, rate_ = 0, bytes_ = 0;
  int runs_ = 0, next_run_ = 0;
  Run run_[2 * kMaxTileKeys];
};
