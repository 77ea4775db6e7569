// The workspace that Python allocated, and hints that keep the memory system ahead of the arithmetic.
#pragma once

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/simd.h"

namespace dpr::DPR_ISA {

// Hands out whole cache lines. With a null base it only counts, so one layout gives size and addresses.
class Arena {
 public:
  explicit Arena(float* base) : base_(base) {}

  float* take(Index floats) {
    float* start = base_ ? base_ + used_ : nullptr;
    used_ += round_up(floats, kLineFloats);
#ifdef __SANITIZE_ADDRESS__
    // AddressSanitizer sees one allocation, so a poisoned gap must show it where each buffer ends.
    if (base_) ASAN_POISON_MEMORY_REGION(base_ + used_, gap_ * sizeof(float));
    used_ += gap_;
#endif
    return start;
  }

  // For buffers that are also walked as one.
  void leave_no_gaps() { gap_ = 0; }

  Index used() const { return used_; }

 private:
  float* base_;
  Index used_ = 0;
  Index gap_ = 18 * kLineFloats;  // longer than a row of a staged block
};

struct Span {
  uintptr_t start;
  Index bytes;

  DPR_INLINE uintptr_t last() const { return start + bytes - 1; }
  DPR_INLINE Span piece(Index i, Index pieces) const { return {start + bytes * i / pieces, bytes / pieces}; }
};

// A large output is usually fresh from the OS, and faulting it in 4 KB at a time can take as long as the
// op. NumPy gives the same advice for arrays of this size.
inline void advise_huge_pages([[maybe_unused]] Span output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (output.bytes < Index{2 * kHugePage}) return;
  const uintptr_t start = round_up(output.start, kHugePage);
  madvise(reinterpret_cast<void*>(start), (output.start + output.bytes - start) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// A prefetch of a page that was never written walks the page tables each time, which can slow a product
// tenfold. The span must be this thread's alone, and be overwritten later.
inline void map_pages(Span output) {
  constexpr uintptr_t kPage = 4096;
  for (uintptr_t at = output.start; at < output.start + output.bytes; at = (at | (kPage - 1)) + 1) {
    *reinterpret_cast<volatile char*>(at) = 0;
  }
}

// A large product leaves the memory system idle, so on each step it fetches a little of two spans in turn.
class Prefetcher {
 public:
  Prefetcher(Span first, Span second, Index steps)
      : now_(first.bytes ? first.last() : (second.bytes ? second.last() : uintptr_t(this))),
        next_(second.bytes ? second.last() : now_),
        stride_(min_of<Index>(64, ceil_div(2 * max_of(first.bytes, second.bytes), steps))) {}

  // Downwards: the stride is rounded up, and the pages after a span may not be mapped yet.
  DPR_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(now_), 0, 2);
    const uintptr_t later = now_ - stride_;
    now_ = next_;
    next_ = later;
  }

 private:
  uintptr_t now_, next_;
  Index stride_;
};

struct NoPrefetch {
  DPR_INLINE void step() {}
};

}  // namespace dpr::DPR_ISA
