// Where each sequence starts among a call's tokens: every L tokens or, in a packed call, as cu_seqlens says.
#pragma once

#include <cstdio>
#include <stdexcept>

#include "cpu/simd.h"
#include "dpr/problem.h"

namespace dpr::DPR_ISA {

class Sequences {
 public:
  explicit Sequences(const Shape& shape) : length_(shape.length), count_(shape.sequences) {}

  // Checks cu_seqlens and copies it to `starts`, less its empty sequences. The kernels read only the copy,
  // which no other thread can change under them.
  void unpack(const Shape& shape, Offsets cu_seqlens, Index* starts) {
    if (shape.sequences != 1 || shape.history) {
      throw std::invalid_argument("cu_seqlens needs x to be one row of tokens, with no state");
    }
    if (const Index first = entry(cu_seqlens, 0); first != 0) {
      refuse("cu_seqlens starts at %lld, but should start at 0", first);
    }
    starts_ = starts;
    count_ = starts[0] = 0;
    for (Index i = 1; i < shape.boundaries; ++i) {
      const Index start = starts[count_], end = entry(cu_seqlens, i);
      if (end < start) refuse("cu_seqlens decreases from %lld to %lld at index %lld", start, end, i);
      if (end > start) starts[++count_] = end;
    }
    if (starts[count_] != length_) {
      refuse("cu_seqlens ends at %lld, but should end at the number of tokens, %lld", starts[count_],
             length_);
    }
  }

  bool are_packed() const { return starts_; }

  // Past the last sequence, it gives the number of tokens.
  DPR_INLINE Index start(Index sequence) const {
    sequence = min_of(sequence, count_);
    return starts_ ? starts_[sequence] : sequence * length_;
  }

  // The sequence that a token belongs to.
  DPR_INLINE Index of(Index token) const {
    if (!starts_) return token / length_;
    Index low = 0, high = count_;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (starts_[middle] <= token ? low : high) = middle;
    }
    return low;
  }

 private:
  static Index entry(Offsets offsets, Index i) {
    if (offsets.is_int64) return static_cast<const int64_t*>(offsets.data)[i];
    return static_cast<const int32_t*>(offsets.data)[i];
  }

  template <class... Numbers>
  [[noreturn]] static void refuse(const char* format, Numbers... numbers) {
    char message[160];
    std::snprintf(message, sizeof message, format, static_cast<long long>(numbers)...);
    throw std::invalid_argument(message);
  }

  Index length_, count_;
  const Index* starts_ = nullptr;
};

}  // namespace dpr::DPR_ISA
