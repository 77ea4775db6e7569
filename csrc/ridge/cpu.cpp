// The solver on a CPU, compiled once an instruction set. Each SIMD lane holds a problem, and all lanes walk
// the supports together, so the search has no shuffles, no gathers and few branches.
#include <memory>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "ridge/active_set.h"
#include "ridge/gradient.h"

namespace dpr::DPR_ISA {
namespace {

using namespace ridge;

constexpr int kProblems = kLanes / 2;
typedef double Lanes __attribute__((vector_size(8 * kProblems)));

// From about here the search costs ten times what an active-set solve that fails has wasted.
constexpr int kActiveSetMinSupports = 4000;
// In supports or entries of gram: some 20 microseconds, which is what waking a thread can cost.
constexpr int64_t kParallelMinWork = 10000;
constexpr int kPartsPerThread = 4;  // evens out runs of easy and of hard problems

struct SingleThread {
  DPR_INLINE int rank() const { return 0; }
  DPR_INLINE int size() const { return 1; }
  DPR_INLINE void sync() const {}

  template <class Mask>
  DPR_INLINE bool any(Mask lanes) const {
#if DPR_LANES == 8 && defined(__AVX2__)
    return __builtin_ia32_movmskpd256(Lanes(lanes));
#else
    int64_t found = 0;
    for (int i = 0; i < kProblems; ++i) found |= lanes[i];
    return found;
#endif
  }
};

// Gathers the problems that need the search until they fill the lanes.
class Solver {
 public:
  explicit Solver(const Call& call)
      : call_(call),
        staged_(new Lanes[Staged<Lanes>::size(call.experts)]()),
        is_long_(call.supports() >= kActiveSetMinSupports) {}

  void add(int64_t n) {
    const Staged<double, kProblems> lane{reinterpret_cast<double*>(staged_.get()) + filled_};
    const bool finite = stage(call_, n, SingleThread{}, orders_[filled_], lane);
    for (int i = 0; i < call_.experts; ++i) call_.w.set(finite ? 0 : kNaN, n, i);
    if (!finite || (is_long_ && try_active_set(n, lane))) return;
    waiting_[filled_++] = n;
    if (filled_ == kProblems) flush();
  }

  [[gnu::noinline]] void flush() {
    if (filled_ == 0) return;
    search<kLargestUnrolled>(Staged<Lanes>{staged_.get()}, call_.experts, call_.k, SingleThread{}, best_);
    for (int lane = 0; lane < filled_; ++lane) {
      // A fixed count of stores, so that no branch depends on the support's size.
      const int last = int(best_.size[lane]) - 1;
      for (int i = 0; i < call_.k; ++i) {
        const int at = min_of(i, last);
        call_.w.set(best_.weight[at][lane], waiting_[lane], orders_[lane].expert[int(best_.place[at][lane])]);
      }
    }
    filled_ = 0;
  }

 private:
  [[gnu::noinline]] bool try_active_set(int64_t n, Staged<double, kProblems> lane) const {
    ActiveSet active_set(lane, call_.experts);
    if (!active_set.solve(call_.k)) return false;
    for (int i = 0; i < call_.experts; ++i) call_.w.set(active_set.weight(i), n, orders_[filled_].expert[i]);
    return true;
  }

  const Call call_;
  const std::unique_ptr<Lanes[]> staged_;
  const bool is_long_;
  int filled_ = 0;
  int64_t waiting_[kProblems];
  Ordering orders_[kProblems];
  Best<Lanes, kMaxSupport> best_{};
};

template <class Work>
void split(const Call& call, int64_t work_each, int threads, Work work) {
  const bool alone = threads == 1 || call.problems * work_each < kParallelMinWork;
  const Index parts = min_of<Index>(threads * kPartsPerThread, ceil_div<Index>(call.problems, kProblems));
  const int count = alone ? 1 : int(parts);
  run_phases(threads, count, [&](int part) { work(share(call.problems, part, count)); });
}

}  // namespace

void ridge_forward(const Call& call, int threads) {
  split(call, call.supports() + call.experts * call.experts, threads, [&](Range range) {
    Solver solver(call);
    for (Index n = range.begin; n < range.end; ++n) solver.add(n);
    solver.flush();
  });
}

void ridge_backward(const Call& call, int threads) {
  split(call, 2 * call.experts * call.experts, threads, [call](Range range) {
    double staged[Staged<double>::size(kMaxExperts)];
    Ordering order;
    Adjoint adjoint;
    for (Index n = range.begin; n < range.end; ++n) differentiate(call, n, SingleThread{}, order, {staged}, adjoint);
  });
}

}  // namespace dpr::DPR_ISA
