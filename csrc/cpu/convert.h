// Moves between the tensors' own dtypes and strides, and rows of fp32 padded to whole vectors.
#pragma once

#include "cpu/simd.h"

#if defined(__F16C__) || defined(__AVX512F__)
#include <immintrin.h>
#endif

namespace dpr::DPR_ISA {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};
typedef uint16_t ShortVec __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

DPR_INLINE BitsVec load_bits(const void* from) {
  return __builtin_convertvector(*static_cast<const ShortVec*>(from), BitsVec);
}

DPR_INLINE void store_bits(void* to, BitsVec bits) {
  *static_cast<ShortVec*>(to) = __builtin_convertvector(bits, ShortVec);
}

DPR_INLINE Vec load(const BFloat16* from) { return Vec(load_bits(from) << 16); }

DPR_INLINE void store(BFloat16* to, Vec v) {
  const BitsVec bits = BitsVec(v);
  const BitsVec nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(to, v == v ? nearest_even : BitsVec{} + 0x7fc0);
}

#if DPR_LANES == 16 && defined(__AVX512F__)
// With a full mask, as GCC 12 warns of an uninitialised value inside the unmasked forms.
DPR_INLINE Vec load(const Half* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

DPR_INLINE void store(Half* to, Vec v) {
  const __m256i narrow = _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrow);
}
#elif DPR_LANES == 8 && defined(__F16C__)
DPR_INLINE Vec load(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

DPR_INLINE void store(Half* to, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

DPR_INLINE Vec load(const Half* from) {
  const BitsVec bits = load_bits(from), size = bits & 0x7fff;
  const BitsVec normal = (size << 13) + kHalfRebias;
  const BitsVec denormal = BitsVec(__builtin_convertvector(IntVec(size), Vec) * 0x1p-24f);
  return Vec((size < 0x400    ? denormal
              : size < 0x7c00 ? normal
                              : normal + kHalfRebias) |
             (bits & 0x8000) << 16);
}

DPR_INLINE void store(Half* to, Vec v) {
  const Vec size = abs(v);
  const BitsVec bits = BitsVec(size);
  const BitsVec normal = (bits - kHalfRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const BitsVec denormal = BitsVec(size + 0.5f) & 0x7ff;  // floats near 1/2 are 2^-24 apart, as denormals are
  const BitsVec beyond = size == size ? BitsVec{} + 0x7c00 : BitsVec{} + 0x7e00;
  store_bits(to, (size < 0x1p-14f   ? denormal
                  : size < 65536.0f ? normal
                                    : beyond) |
                     (BitsVec(v) >> 16 & 0x8000));
}
#endif

// Calls body(pointer), with the pointer typed as `dtype` says.
template <class Body>
DPR_INLINE void with_type(const void* data, DType dtype, Body body) {
  void* address = const_cast<void*>(data);
  if (dtype == DType::f32) return body(static_cast<float*>(address));
  if (dtype == DType::f16) return body(static_cast<Half*>(address));
  return body(static_cast<BFloat16*>(address));
}

// The first `count` elements, `step` apart; the other lanes are 0.
template <class T>
DPR_INLINE Vec load_some(const T* from, Index count, Index step = 1) {
  if (count >= kLanes && step == 1) return load(from);
  T some[kLanes];
  DPR_UNROLL for (int i = 0; i < kLanes; ++i) some[i] = i < count ? from[i * step] : T{};
  return load(some);
}

template <class T>
DPR_INLINE void store_some(T* to, Vec v, Index count, Index step = 1) {
  if (count >= kLanes && step == 1) return store(to, v);
  T some[kLanes];
  store(some, v);
  DPR_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i * step] = some[i];
  }
}

template <class T>
DPR_INLINE void read_row(const T* from, Index count, Index step, float* to) {
  Index i = 0;
  if (step == 1) {
    _Pragma("GCC unroll 4") for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
    if (0 < i && i < count) {  // a last vector that overlaps the one before is quicker than a partial one
      store(to + i, Vec{});
      return store(to + count - kLanes, load(from + count - kLanes));
    }
  } else if (step == 0) {  // the gradient of a sum
    const Vec same = load_some(from, kLanes, 0);
    for (; i + kLanes <= count; i += kLanes) store(to + i, same);
  }
  if constexpr (std::is_same_v<T, float>) {  // only a conversion is worth gathering a vector for
    if (i < count) store(to + whole_vectors(count) - kLanes, Vec{});
    _Pragma("GCC unroll 4") for (; i < count; ++i) to[i] = from[i * step];
  } else {
    for (; i < count; i += kLanes) store(to + i, load_some(from + i * step, count - i, step));
  }
}

template <class T>
DPR_INLINE void write_row(const float* from, Index count, T* to, Index step) {
  Index i = 0;
  if (step == 1) {
    _Pragma("GCC unroll 4") for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
    if (0 < i && i < count) return store(to + count - kLanes, load(from + count - kLanes));  // as in read_row
  }
  if constexpr (std::is_same_v<T, float>) {
    _Pragma("GCC unroll 4") for (; i < count; ++i) to[i * step] = from[i];
  } else {
    for (; i < count; i += kLanes) store_some(to + i * step, load(from + i), count - i, step);
  }
}

// A matrix inside a tensor. Element (row, column) is at offset + row * row_step + column * column_step.
struct View {
  Array array;
  Index offset, rows, columns, row_step, column_step = 1;

  DPR_INLINE View some_rows(Index first, Index count) const {
    return {array, offset + first * row_step, count, columns, row_step, column_step};
  }

  DPR_INLINE View some_columns(Index first, Index count) const {
    return {array, offset + first * column_step, rows, count, row_step, column_step};
  }
};

// The hardware does not fetch ahead from one page to the next, so short rows that lie far apart need a hint.
template <class T>
DPR_INLINE void fetch_later_row(const T* row, const View& view) {
  constexpr Index kRowsAhead = 4, kFarBytes = 2048;
  if (view.row_step * Index{sizeof(T)} < kFarBytes || view.column_step != 1) return;
  const uintptr_t later = uintptr_t(row) + kRowsAhead * view.row_step * sizeof(T);
  for (size_t at = 0; at < view.columns * sizeof(T); at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(later + at));
}

// As one long row where neither side has anything between its rows.
DPR_INLINE View flattened(const View& view, Index pitch) {
  const bool dense =
      view.column_step == 1 && view.row_step == pitch && view.columns == pitch && pitch % kLanes == 0;
  return dense ? View{view.array, view.offset, 1, view.rows * pitch, 0} : view;
}

// Fills rows `pitch` apart, with zeros up to a whole vector. An absent array reads as zeros.
inline void read(const View& view, float* to, Index pitch) {
  const View from = flattened(view, pitch);
  if (!from.array.data) {
    for (Index r = 0; r < from.rows; ++r) zero(to + r * pitch, whole_vectors(from.columns));
    return;
  }
  with_type(from.array.data, from.array.dtype, [from, to, pitch](auto* data) {
    data += from.offset;
    Index r = 0;
    if (from.row_step == 1 && from.column_step > 1) {  // stored transposed: turn whole squares
      for (; from.rows >= kLanes && r < from.rows; r += kLanes) {
        const Index top = min_of(r, from.rows - kLanes);  // the last square overlaps the one before
        for (Index c = 0; c < from.columns; c += kLanes) {
          Vec square[kLanes];
          DPR_UNROLL for (int i = 0; i < kLanes; ++i) {
            square[i] = c + i < from.columns ? load(data + (c + i) * from.column_step + top) : Vec{};
          }
          transpose(square);
          DPR_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (top + i) * pitch + c, square[i]);
        }
      }
    }
    for (; r < from.rows; ++r) {
      fetch_later_row(data + r * from.row_step, from);
      read_row(data + r * from.row_step, from.columns, from.column_step, to + r * pitch);
    }
  });
}

// The reverse of `read`. An absent array is skipped.
inline void write(const float* from, Index pitch, const View& view) {
  const View to = flattened(view, pitch);
  if (!to.array.data) return;
  with_type(to.array.data, to.array.dtype, [from, pitch, to](auto* data) {
    for (Index r = 0; r < to.rows; ++r) {
      fetch_later_row(data + to.offset + r * to.row_step, to);
      write_row(from + r * pitch, to.columns, data + to.offset + r * to.row_step, to.column_step);
    }
  });
}

inline void clear(Array array, Index elements) {
  if (array.data) std::memset(array.data, 0, elements * (array.dtype == DType::f32 ? 4 : 2));
}

DPR_INLINE Array floats(const float* data) { return {const_cast<float*>(data), DType::f32}; }

inline float read_scalar(Array from) {
  float lanes[kLanes];
  read({from, 0, 1, 1, 1}, lanes, 0);
  return lanes[0];
}

inline void write_scalar(float value, Array to) {
  const float lanes[kLanes] = {value};
  write(lanes, 0, {to, 0, 1, 1, 1});
}

}  // namespace dpr::DPR_ISA
