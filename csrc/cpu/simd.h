// One vector type for every instruction set, on the compiler's vector extensions.
//
// Everything built on it lives in namespace dpr::DPR_ISA, so each compilation has its own symbols.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/array.h"

// Tests set DPR_LANES to run AVX-512's tile shapes on a machine that lacks it.
#ifndef DPR_LANES
#if defined(__AVX512F__)
#define DPR_LANES 16
#elif defined(__AVX2__)
#define DPR_LANES 8
#else
#define DPR_LANES 4
#endif
#endif

#define DPR_LAMBDA __attribute__((always_inline))

namespace dpr::DPR_ISA {

using Index = int64_t;

constexpr Index kLanes = DPR_LANES;
constexpr Index kLineFloats = 16;  // a 64-byte cache line
#if DPR_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

DPR_INLINE Index whole_vectors(Index floats) { return round_up(floats, kLanes); }

// A row pitch of an odd number of cache lines, so that a column spreads over all cache sets.
DPR_INLINE constexpr Index pitch_for(Index floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

DPR_INLINE Vec splat(float value) { return value - Vec{}; }
DPR_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
DPR_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }
DPR_INLINE void add_to(float* to, Vec v) { store(to, load(to) + v); }

DPR_INLINE void zero(float* to, Index floats) { std::memset(to, 0, floats * sizeof(float)); }

DPR_INLINE void add(float* to, const float* from, Index floats) {
  for (Index i = 0; i < floats; i += kLanes) add_to(to + i, load(from + i));
}

DPR_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  DPR_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <class Lanes, int... I>
DPR_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes::source(I)...);
#else
  return __builtin_shuffle(a, b, IntVec{Lanes::source(I)...});
#endif
}

// Of two vectors cut into runs of `Run` lanes, the even (or odd) runs of both, taking turns.
template <int Run, bool Odd>
struct Interleave {
  static constexpr int source(int lane) { return (lane & Run ? kLanes + lane - Run : lane) + Odd * Run; }
  static DPR_INLINE Vec of(Vec a, Vec b) {
    return shuffle<Interleave>(a, b, std::make_integer_sequence<int, kLanes>{});
  }
};

template <int Run = 1>
DPR_INLINE void transpose(Vec (&rows)[kLanes]) {
  DPR_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    const Vec a = rows[i], b = rows[i | Run];
    rows[i] = Interleave<Run, false>::of(a, b);
    rows[i | Run] = Interleave<Run, true>::of(a, b);
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(rows);
}

template <int Run = kLanes / 2>
DPR_INLINE float sum_lanes(Vec v) {
  v += Interleave<Run, true>::of(v, v);
  if constexpr (Run > 1) return sum_lanes<Run / 2>(v);
  return v[0];
}

DPR_INLINE Vec abs(Vec v) { return Vec(IntVec(v) & 0x7fffffff); }

}  // namespace dpr::DPR_ISA
