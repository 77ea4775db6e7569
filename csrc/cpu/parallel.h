// Splitting a call over threads: torch's own OpenMP threads or, in a build without OpenMP, those of pool.h.
#pragma once

#include "cpu/simd.h"

namespace dpr {

// Runs job(context, rank) for each rank under `size` at once, the first on this thread.
void run_in_pool(int size, void (*job)(const void* context, int rank), const void* context);

}  // namespace dpr

namespace dpr::DPR_ISA {

struct Range {
  Index begin, end;
  DPR_INLINE Index size() const { return end - begin; }
  DPR_INLINE bool holds(Index i) const { return begin <= i && i < end; }
};

DPR_INLINE Range share(Index total, int part, int parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

template <class Body>
DPR_INLINE void for_each_piece(Range whole, Index size, Body body) {
  for (Index at = whole.begin; at < whole.end; at += size) body(Range{at, min_of(whole.end, at + size)});
}

// Runs phase(part) for every part, each phase after the whole of the one before. Work is tied to parts
// and not to threads, so results do not depend on how many threads OpenMP really grants.
template <class... Phases>
void run_phases(int threads, int parts, Phases... phases) {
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
#else
  if (const int size = min_of(threads, parts); size > 1) {
    auto run = [=](auto phase) {
      auto job = [&](int rank) {
        for (int part = rank; part < parts; part += size) phase(part);
      };
      run_in_pool(
          size, [](const void* context, int rank) { (*static_cast<const decltype(job)*>(context))(rank); },
          &job);
    };
    (run(phases), ...);
    return;
  }
#endif
  auto run = [parts](auto phase) {
    for (int part = 0; part < parts; ++part) phase(part);
  };
  (run(phases), ...);
}

}  // namespace dpr::DPR_ISA
