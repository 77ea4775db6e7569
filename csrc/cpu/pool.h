// Threads for a build without OpenMP. Only module.cpp includes this, so all instruction sets share them.
//
// As with OpenMP, each calling thread has helpers of its own, which end when it does.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace dpr {
namespace {

using Job = void (*)(const void* context, int rank);

class Helper {
 public:
  explicit Helper(int rank) : thread_([this, rank] { serve(rank); }) {}

  ~Helper() {
    start(nullptr, nullptr);
    thread_.join();
  }

  void start(Job job, const void* context) {
    job_ = job;
    context_ = context;
    set_busy(true);
  }

  void finish() { wait_until_busy_is(false); }

 private:
  // Waking a sleeper can take as long as a small call, so a wait starts with this much polling.
  static constexpr std::chrono::microseconds kPolling{200};

  void serve(int rank) {
    for (wait_until_busy_is(true); job_; wait_until_busy_is(true)) {
      job_(context_, rank);
      set_busy(false);
    }
  }

  void set_busy(bool busy) {
    const std::lock_guard<std::mutex> lock(mutex_);
    busy_ = busy;
    changed_.notify_all();
  }

  void wait_until_busy_is(bool wanted) {
    using Clock = std::chrono::steady_clock;
    for (const auto end = Clock::now() + kPolling; Clock::now() < end; std::this_thread::yield()) {
      if (busy_ == wanted) return;
    }
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [&] { return busy_ == wanted; });
  }

  Job job_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread thread_;  // last, as it starts to use the others
};

using Helpers = std::vector<std::unique_ptr<Helper>>;
thread_local Helpers idle_helpers;

// A forked child has none of the threads, and could never join them.
[[maybe_unused]] const int forgets_on_fork = pthread_atfork(nullptr, nullptr, [] {
  for (auto& helper : idle_helpers) static_cast<void>(helper.release());
  idle_helpers.clear();
});

}  // namespace

void run_in_pool(int size, Job job, const void* context) {
  // Taken out while they work: a Python signal handler can make another call on this thread.
  Helpers helpers;
  helpers.swap(idle_helpers);
  while (int(helpers.size()) < size - 1) helpers.push_back(std::make_unique<Helper>(int(helpers.size()) + 1));
  [&]() noexcept {  // the helpers use this thread's stack, so it cannot unwind
    for (int i = 0; i < size - 1; ++i) helpers[i]->start(job, context);
    job(context, 0);
    for (int i = 0; i < size - 1; ++i) helpers[i]->finish();
  }();
  helpers.swap(idle_helpers);
}

}  // namespace dpr
