// The three homes of a matrix, and the moves between them: a Matrix in global memory, a Tile of it in
// shared memory, and a Strip of it in one warp's registers.
#pragma once

#include "common/array.h"
#include "cuda/mma.cuh"

namespace dpr::cuda {

// Calls body(zero), where zero has the type that `dtype` names.
template <class Body>
void with_element_type(DType dtype, Body body) {
  if (dtype == DType::f32) body(float{});
  if (dtype == DType::f16) body(Half{});
  if (dtype == DType::bf16) body(BFloat{});
}

DPR_DEVICE float element(const Array& array, int i) {
  if (array.dtype == DType::f16) return float(static_cast<const Half*>(array.data)[i]);
  if (array.dtype == DType::bf16) return float(static_cast<const BFloat*>(array.data)[i]);
  return static_cast<const float*>(array.data)[i];
}

DPR_DEVICE void set_element(const Array& array, int i, float value) {
  if (array.dtype == DType::f16) static_cast<Half*>(array.data)[i] = Half(value);
  if (array.dtype == DType::bf16) static_cast<BFloat*>(array.data)[i] = BFloat(value);
  if (array.dtype == DType::f32) static_cast<float*>(array.data)[i] = value;
}

// The Euclidean norm of one row, found by a whole warp.
DPR_DEVICE float row_norm(const Array& array, int row, int columns) {
  return sqrtf(warp_sum(columns, [&](int i) {
    const float value = element(array, row * columns + i);
    return value * value;
  }));
}

// What one thread moves in one instruction, or two for 32 bytes.
template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Vector {
  uint32_t word[kBytes / 4];
};

template <class T, int N>
DPR_DEVICE void read(float (&values)[N], const T* from) {
  const auto vector = *reinterpret_cast<const Vector<N * sizeof(T)>*>(from);
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    float2 pair;
    if constexpr (sizeof(T) == 2) {
      pair = unpack_pair(T{}, vector.word[i / 2]);
    } else {
      pair = {__uint_as_float(vector.word[i]), __uint_as_float(vector.word[i + 1])};
    }
    values[i] = pair.x, values[i + 1] = pair.y;
  }
}

template <class T, int N>
DPR_DEVICE void write(T* to, const float (&values)[N]) {
  Vector<N * sizeof(T)> vector;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    if constexpr (sizeof(T) == 2) {
      vector.word[i / 2] = pack_pair(T{}, values[i], values[i + 1]);
    } else {
      vector.word[i] = __float_as_uint(values[i]), vector.word[i + 1] = __float_as_uint(values[i + 1]);
    }
  }
  *reinterpret_cast<decltype(vector)*>(to) = vector;
}

// Row-major and contiguous. Reads outside it give zero, and writes outside it are dropped.
template <class T>
struct Matrix {
  T* data;
  int64_t rows;
  int columns;

  DPR_DEVICE T* at(int64_t row, int column) const { return data + row * columns + column; }
  // Whether each run of 8 columns is whole, and aligned for vector moves.
  DPR_DEVICE bool in_vectors() const { return columns % 8 == 0 && uintptr_t(data) % 16 == 0; }
};

template <class T, int kWidth>
struct Tile {
  // 16 spare bytes a row put 8 consecutive rows on different banks.
  static constexpr int kPitch = kWidth + 16 / sizeof(T);
  static DPR_INLINE constexpr int bytes(int rows) { return rows * kPitch * sizeof(T); }

  T* data;

  DPR_DEVICE explicit Tile(void* memory) : data(static_cast<T*>(memory)) {}
  DPR_DEVICE T* at(int row, int column) const { return data + row * kPitch + column; }
};

// A block of kThreads starts to fill a tile's first `rows` x `columns` from `matrix`, at (top, left).
// wait_for_copies() and a barrier finish it.
template <int kThreads, class T, int kWidth>
DPR_DEVICE void stage(Tile<T, kWidth> tile, const Matrix<const T>& matrix, int64_t top, int left, int rows,
                      int columns = kWidth) {
  constexpr int kRun = 16 / sizeof(T), kRunsInRow = kWidth / kRun, kRowStep = kThreads / kRunsInRow;
  const int column = threadIdx.x % kRunsInRow * kRun, present = matrix.columns - (left + column);
  if (column >= columns) return;
  auto for_runs = [&](auto copy) {
    int row = threadIdx.x / kRunsInRow;
    int64_t index = (top + row) * matrix.columns + left + column;
    const uint64_t size = present > 0 ? matrix.rows * matrix.columns : 0;
#pragma unroll 1
    for (; row < rows; row += kRowStep, index += kRowStep * matrix.columns) {
      if (uint64_t(index) < size) {
        copy(tile.at(row, column), matrix.data + index);
      } else {
        *reinterpret_cast<Vector<16>*>(tile.at(row, column)) = {};
      }
    }
  };
  if (matrix.in_vectors()) return for_runs([](T* to, const T* from) { copy_async(to, from); });
  for_runs([&](T* to, const T* from) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) to[i] = i < present ? from[i] : T(0.0f);
  });
}

// 16 rows x 32 columns as four tensor-core results. Their columns are interleaved so that lane 4g + t holds
// columns 8t to 8t + 7 of rows g and g + 8, which it can move as vectors.
struct Strip {
  static constexpr int kColumns = 32;
  // The column that a row of strips keeps in column n of its j-th fragment.
  static DPR_DEVICE int column_of(int j, int n) { return j / 4 * 32 + n / 2 * 8 + j % 4 * 2 + n % 2; }

  FragC frag[4];

  DPR_DEVICE float& at(int half, int i) { return frag[i / 2].value[2 * half + i % 2]; }
};

// Calls body(half, i) for each of a thread's values in a Strip: row g + 8 * half, column 8t + i.
template <class Body>
DPR_DEVICE void for_strip(Body body) {
#pragma unroll
  for (int n = 0; n < 16; ++n) body(n / 8, n % 8);
}

// read_run(values, row, column) supplies each of a thread's two runs of 8 columns.
template <class ReadRun>
DPR_DEVICE Strip gather_strip(ReadRun read_run) {
  float runs[2][8] = {};
  read_run(runs[0], quad(), 8 * quad_lane());
  read_run(runs[1], quad() + 8, 8 * quad_lane());
  Strip strip;
  for_strip([&](int half, int i) { strip.at(half, i) = runs[half][i]; });
  return strip;
}

template <class WriteRun>
DPR_DEVICE void scatter_strip(Strip strip, WriteRun write_run) {
  float runs[2][8];
  for_strip([&](int half, int i) { runs[half][i] = strip.at(half, i); });
  write_run(runs[0], quad(), 8 * quad_lane());
  write_run(runs[1], quad() + 8, 8 * quad_lane());
}

template <class T, int kWidth>
DPR_DEVICE Strip load_strip(Tile<T, kWidth> tile, int top, int left) {
  return gather_strip([&](auto& run, int row, int column) { read(run, tile.at(top + row, left + column)); });
}

template <class T, int kWidth>
DPR_DEVICE void store_strip(Tile<T, kWidth> tile, int top, int left, const Strip& strip) {
  scatter_strip(strip, [&](auto& run, int row, int column) {
    write(tile.at(top + row, left + column), run);
  });
}

DPR_DEVICE Strip load_strip(const Matrix<const float>& matrix, int64_t top, int left) {
  return gather_strip([&](auto& run, int row, int column) {
    const int present = matrix.columns - (left + column);
    if (top + row >= matrix.rows || present <= 0) return;
    const float* from = matrix.at(top + row, left + column);
    if (matrix.in_vectors()) return read(run, from);
#pragma unroll
    for (int i = 0; i < 8; ++i) run[i] = i < present ? from[i] : 0.0f;
  });
}

template <class T>
DPR_DEVICE void store_strip(const Matrix<T>& matrix, int64_t top, int left, const Strip& strip) {
  scatter_strip(strip, [&](auto& run, int row, int column) {
    const int present = matrix.columns - (left + column);
    if (top + row >= matrix.rows || present <= 0) return;
    T* to = matrix.at(top + row, left + column);
    if (matrix.in_vectors()) return write(to, run);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < present) to[i] = T(run[i]);
    }
  });
}

}  // namespace dpr::cuda
