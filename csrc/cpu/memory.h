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

  template <class T>
  T* take(Index count) {
    return reinterpret_cast<T*>(take(ceil_div<Index>(count * sizeof(T), sizeof(float))));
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

// Fetches a little further on each step.
struct Stream {
  uintptr_t at;
  Index stride;

  DPR_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at += stride;
  }
};

// A large product leaves the memory system idle, so its inner loops share out fetching what is needed later.
class Prefetcher {
 public:
  static constexpr int kSpans = 4;

  Prefetcher(const Span (&spans)[kSpans], Index steps) {
    Index bytes = 0;
    for (int i = 0; i < kSpans; ++i) bytes += (left_[i] = spans[i]).bytes;
    stride_ =
        min_of<Index>(64, ceil_div(bytes + bytes / 8, steps));  // to spare, as each span ends in mid-loop
  }

  // It never leaves its span, as the pages beyond may not be mapped yet.
  DPR_INLINE Stream take(Index steps) {
    while (now_ < kSpans && left_[now_].bytes < steps) ++now_;
    if (now_ == kSpans) return {uintptr_t(this), 0};
    Span& span = left_[now_];
    Stream stream{span.start, stride_};
    if (span.bytes < steps * stride_) stream.stride = span.bytes / steps;
    span = {span.start + steps * stream.stride, span.bytes - steps * stream.stride};
    return stream;
  }

 private:
  Span left_[kSpans];
  Index stride_;
  int now_ = 0;
};

struct NoPrefetch {
  DPR_INLINE NoPrefetch take(Index) const { return {}; }
  DPR_INLINE void step() const {}
};

}  // namespace dpr::DPR_ISA
