// Shares a CPU call's problems among threads, in such a way that Ctrl-C can end it.
//
// Only the calling thread can ask Python about signals. It does so between pieces of work and, once it has
// run out of those, while it waits for the other threads. A short call never asks.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace dpr::DPR_ISA {

// Work is counted in supports or entries of gram, which take a few nanoseconds each.
constexpr int64_t kWorkBetweenChecks = 100000;
constexpr std::chrono::milliseconds kSignalInterval{100};  // asking takes the GIL, which can mean a 5 ms wait

// One thread's view of whether the call should stop.
class Interrupt {
 public:
  // `check` is null on every thread but the caller's.
  Interrupt(std::atomic<bool>& raised, SignalCheck check) : raised_(raised), check_(check) {}

  DPR_INLINE bool after(int64_t work) {
    if (check_ && (work_ += work) >= kWorkBetweenChecks) poll();
    return raised_.load(std::memory_order_relaxed);
  }

  // Calls body(n) over the range, unless interrupted. Small problems go in runs, to spare them the check.
  template <class Body>
  DPR_INLINE void for_each(Range range, int64_t work_each, Body body) {
    const Index run = ceil_div(kWorkBetweenChecks, work_each);
    for (Index n = range.begin; n < range.end;) {
      const Index end = min_of(n + run, range.end);
      if (after((end - n) * work_each)) return;
      for (; n < end; ++n) body(n);
    }
  }

  // A sleep would delay a short call, so the wait only yields until it has proved long.
  void wait_for(const std::atomic<int>& working) {
    while (check_ && working > 0) {
      poll();
      if (has_asked_) std::this_thread::sleep_for(std::chrono::microseconds(200));
      std::this_thread::yield();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[gnu::noinline]] void poll() {
    work_ = 0;
    const Clock::time_point now = Clock::now();
    if (asked_at_ == Clock::time_point{}) asked_at_ = now;
    if (now - asked_at_ < kSignalInterval || raised_) return;
    raised_ = check_();
    asked_at_ = Clock::now(), has_asked_ = true;
  }

  std::atomic<bool>& raised_;
  const SignalCheck check_;
  int64_t work_ = 0;
  Clock::time_point asked_at_{};
  bool has_asked_ = false;
};

// Calls work(range, interrupt) on each of `parts` ranges. Threads take the next as they become free.
template <class Work>
void run_interruptibly(Index problems, int parts, int threads, SignalCheck check, Work work) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> next{0}, working{0};
  std::atomic<bool> raised{false};
  run_phases(threads, min_of(threads, parts), [&](int) {
    Interrupt interrupt(raised, std::this_thread::get_id() == caller ? check : nullptr);
    ++working;
    for (int part; !raised && (part = next++) < parts;) work(share(problems, part, parts), interrupt);
    --working;
    interrupt.wait_for(working);
  });
}

}  // namespace dpr::DPR_ISA
