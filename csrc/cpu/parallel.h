// Splitting a call over torch's OpenMP threads.
#pragma once

#include "cpu/simd.h"

namespace dpr::DPR_ISA {

struct Range {
  Index begin, end;
  DPR_INLINE Index size() const { return end - begin; }
  DPR_INLINE bool holds(Index i) const { return begin <= i && i < end; }
};

DPR_INLINE Range share(Index total, int part, int parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

// Runs phase(part) for every part, each phase after the whole of the one before. Work is tied to parts
// and not to threads, so results do not depend on how many threads OpenMP really grants.
template <class... Phases>
void run_phases([[maybe_unused]] int threads, int parts, Phases... phases) {
#ifdef _OPENMP
  if (threads > 1 && parts > 1) {
    int remaining = sizeof...(phases);
    // The whole team, even for fewer parts: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads) firstprivate(remaining)
    {
      auto run = [&](auto phase) {
#pragma omp for schedule(static, 1) nowait
        for (int part = 0; part < parts; ++part) phase(part);
        if (--remaining) {
#pragma omp barrier
        }
      };
      (run(phases), ...);
    }
    return;
  }
#endif
  auto run = [parts](auto phase) {
    for (int part = 0; part < parts; ++part) phase(part);
  };
  (run(phases), ...);
}

}  // namespace dpr::DPR_ISA
