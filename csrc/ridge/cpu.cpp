// The solver on a CPU, compiled once an instruction set. Each SIMD lane holds a problem, and all lanes walk
// the supports together, so the search has no shuffles, no gathers and few branches.
#include <memory>

#include "cpu/kernels.h"
#include "ridge/active_set.h"
#include "ridge/backward.h"
#include "ridge/interrupt.h"

namespace dpr::DPR_ISA {
namespace {

using namespace ridge;

constexpr int kProblems = kLanes / 2;
typedef double Lanes __attribute__((vector_size(8 * kProblems)));

// From about here the search costs ten times what an active-set solve that fails has wasted.
constexpr int kActiveSetMinSupports = 4000;
constexpr int kActiveSetMinK = 3;  // its test of convexity costs E^3, which is more than a smaller search
// In supports or entries of gram: some 20 microseconds, which is what waking a thread can cost.
constexpr int64_t kParallelMinWork = 10000;
constexpr int kMaxSmallExperts = 64;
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

struct InterruptibleThread : SingleThread {
  Interrupt& interrupt;

  DPR_INLINE bool interrupted(int work) const { return interrupt.after(work); }
};

// Gathers the problems that need the search until they fill the lanes.
class Solver {
 public:
  Solver(const Call& call, Interrupt& interrupt)
      : call_(call),
        staged_(new Lanes[Staged<Lanes>::size(call.experts)]()),
        is_long_(call.k >= kActiveSetMinK && call.supports() >= kActiveSetMinSupports),
        interrupt_(interrupt) {}

  void add(int64_t n) {
    const Staged<double, kProblems> lane{reinterpret_cast<double*>(staged_.get()) + filled_};
    const bool finite = stage(call_, n, SingleThread{}, order_, lane);
    for (int i = 0; i < call_.experts; ++i) {
      call_.w.set(finite ? 0 : kNaN, n, i);
      experts_[i][filled_] = order_.expert[i];
    }
    if (!finite || (is_long_ && try_active_set(n, lane))) return;
    waiting_[filled_++] = n;
    if (filled_ == kProblems) flush();
  }

  [[gnu::noinline]] void flush() {
    if (filled_ == 0) return;
    search<kLargestUnrolled>(Staged<Lanes>{staged_.get()}, call_.experts, call_.k,
                             InterruptibleThread{{}, interrupt_}, best_);
    for (int lane = 0; lane < filled_; ++lane) {
      // A fixed count of stores, so that no branch depends on the support's size.
      const int last = int(best_.size[lane]) - 1;
      for (int i = 0; i < call_.k; ++i) {
        const int at = min_of(i, last);
        call_.w.set(best_.weight[at][lane], waiting_[lane], experts_[int(best_.place[at][lane])][lane]);
      }
    }
    filled_ = 0;
  }

 private:
  // Spares a long search where the sparsity limit does not bind. Nothing rests on the method's being right:
  // its answer counts only if it is k-sparse, stationary and of a convex problem, each checked from the data.
  [[gnu::noinline]] bool try_active_set(int64_t n, Staged<double, kProblems> lane) const {
    HeapFactor factor;
    factor.reserve(call_.experts);
    ActiveSet active_set(lane, call_.experts, kSmallestPivot, factor);
    // Experts seldom leave once in, so a support far past k is not worth following.
    if (!active_set.minimise([&, entered = 0]() mutable { return ++entered > 2 * call_.k + 1; }))
      return false;
    if (active_set.size() > call_.k || !active_set.is_accurate()) return false;
    if (!is_convex(lane, call_.experts, factor)) return false;
    for (int i = 0; i < call_.experts; ++i) call_.w.set(active_set.weight(i), n, order_.expert[i]);
    return true;
  }

  const Call call_;
  const std::unique_ptr<Lanes[]> staged_;
  const bool is_long_;
  Interrupt& interrupt_;
  int filled_ = 0;
  int64_t waiting_[kProblems];
  Ordering<kMaxRows> order_;
  int16_t experts_[kMaxExperts][kProblems];  // each lane's order_.expert
  Best<Lanes, kMaxSupport> best_{};
};

// Solves problem n of a dense call. Returns false if it is not positive semi-definite.
[[gnu::noinline]] bool solve_dense(const Call& call, int64_t n, Interrupt& interrupt) {
  const int experts = call.experts;
  const std::unique_ptr<double[]> staged(new double[Staged<double>::size(experts)]);
  const Staged<double> p{staged.get()};
  Ordering<kMaxRows> order;
  const double scale = stage(call, n, SingleThread{}, order, p);
  if (!scale) {
    for (int i = 0; i < experts; ++i) call.w.set(kNaN, n, i);
    return true;
  }
  HeapFactor factor;
  factor.reserve(experts + 1);
  if (!is_semidefinite(call, n, p, scale, factor)) return false;
  add_dense_ridge(p, experts);
  ActiveSet active_set(p, experts, kDenseRidge / 4, factor);
  active_set.minimise([&] { return interrupt.after(experts * experts); });
  for (int i = 0; i < experts; ++i) call.w.set(active_set.weight(i), n, order.expert[i]);
  return true;
}

// A factor of k rows, and a pass over gram.
int64_t work_of_factoring(const Call& call) {
  return int64_t{call.k} * call.k * call.k / 6 + 2 * call.experts * call.experts;
}

// Threads take problems in groups of at least `together`.
template <class Work>
void split(const Call& call, int64_t work_each, int together, int threads, SignalCheck check, Work work) {
  const bool alone = threads == 1 || call.problems * work_each < kParallelMinWork;
  const Index parts = min_of<Index>(threads * kPartsPerThread, ceil_div<Index>(call.problems, together));
  run_interruptibly(call.problems, alone ? 1 : int(parts), threads, check, work);
}

int64_t dense_forward(const Call& call, int threads, SignalCheck check) {
  const int64_t work = work_of_factoring(call);
  std::atomic<int64_t> refused{call.problems};
  split(call, work, 1, threads, check, [&](Range range, Interrupt& interrupt) {
    interrupt.for_each(range, work, [&](Index n) {
      if (n > refused || solve_dense(call, n, interrupt)) return;
      for (int64_t first = refused; n < first;) refused.compare_exchange_weak(first, n);
    });
  });
  return refused;
}

}  // namespace

int64_t ridge_forward(const Call& call, int threads, SignalCheck check) {
  if (call.is_dense()) return dense_forward(call, threads, check);
  const int64_t work = call.supports() + call.experts * call.experts;
  split(call, work, kProblems, threads, check, [&](Range range, Interrupt& interrupt) {
    Solver solver(call, interrupt);
    interrupt.for_each(range, work, [&](Index n) DPR_LAMBDA { solver.add(n); });
    solver.flush();
  });
  return call.problems;
}

void ridge_backward(const Call& call, int threads, SignalCheck check) {
  const int64_t work = work_of_factoring(call);
  const int together = call.is_dense() ? 1 : kProblems;
  split(call, work, together, threads, check, [=](Range range, Interrupt& interrupt) {
    auto run = [&](auto& order, double* staged, auto& adjoint) DPR_LAMBDA {
      interrupt.for_each(range, work, [&](Index n) DPR_LAMBDA {
        differentiate(call, n, SingleThread{}, order, {staged}, adjoint);
      });
    };
    if (call.experts <= kMaxSmallExperts && !call.is_dense()) {  // a tenth faster with all on the stack
      double staged[Staged<double>::size(kMaxSmallExperts)];
      Ordering<kMaxSmallExperts> order;
      Adjoint<kMaxSmallExperts, kMaxSupport> adjoint;
      return run(order, staged, adjoint);
    }
    const std::unique_ptr<double[]> staged(new double[Staged<double>::size(call.experts)]);
    Ordering<kMaxRows> order;
    Adjoint<kMaxRows, kMaxRows, HeapFactor> adjoint;
    adjoint.factor.reserve(call.k);
    run(order, staged.get(), adjoint);
  });
}

}  // namespace dpr::DPR_ISA
