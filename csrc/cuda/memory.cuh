// The three homes of a matrix, and the moves between them: a Matrix in global memory, a Tile of it in
// shared memory, and a Slice of it in one warp's registers.
#pragma once

#include "common/array.h"
#include "cuda/mma.cuh"

namespace dpr::cuda {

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

// N adjacent elements as they lie in memory: what a thread moves in one instruction, or two for 32 bytes.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Run {
  uint32_t word[N * sizeof(T) / 4];

  static DPR_DEVICE Run of(const float (&values)[N]) {
    Run run;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (sizeof(T) == 2) {
        run.word[i / 2] = pack_pair(T{}, values[i], values[i + 1]);
      } else {
        run.word[i] = __float_as_uint(values[i]), run.word[i + 1] = __float_as_uint(values[i + 1]);
      }
    }
    return run;
  }

  static DPR_DEVICE Run at(const T* from) { return *reinterpret_cast<const Run*>(from); }

  // The first `present` elements, one at a time, and then zeros.
  static DPR_DEVICE Run gather(const T* from, int present) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    Run run{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t bits = i < present ? reinterpret_cast<const Bits*>(from)[i] : 0;
      run.word[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8;
    }
    return run;
  }

  DPR_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      const float2 pair = unpack_pair(T{}, word[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return __uint_as_float(word[i]);
    }
  }
};

template <class T, int N>
DPR_DEVICE void read(float (&values)[N], const T* from) {
  const auto run = Run<T, N>::at(from);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = run[i];
}

template <class T, int N>
DPR_DEVICE void write(T* to, const float (&values)[N]) {
  *reinterpret_cast<Run<T, N>*>(to) = Run<T, N>::of(values);
}

// Row-major and contiguous. Reads outside it give zero, and writes outside it are dropped.
template <class T>
struct Matrix {
  T* data;
  int64_t rows;
  int columns;

  DPR_DEVICE T* at(int64_t row, int column) const { return data + row * uint32_t(columns) + column; }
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

template <class T>
constexpr int kInVector = 16 / sizeof(T);

// What copy_async() does, for a run that may be short or misaligned.
template <class T>
DPR_DEVICE void copy_elements(T* to, const T* from, int present) {
  *reinterpret_cast<Run<T, kInVector<T>>*>(to) = Run<T, kInVector<T>>::gather(from, present);
}

// A block of kThreads starts to fill a tile's first `rows` from `matrix`, at (top, left).
// wait_for_copies() and a barrier finish it.
template <int kThreads, class T, int kWidth>
DPR_DEVICE void stage(Tile<T, kWidth> tile, const Matrix<const T>& matrix, int64_t top, int left, int rows) {
  constexpr int kRun = kInVector<T>, kRunsInRow = kWidth / kRun, kRowStep = kThreads / kRunsInRow;
  const int column = threadIdx.x % kRunsInRow * kRun, present = matrix.columns - (left + column);
  auto for_rows = [&](auto copy) {
    int row = threadIdx.x / kRunsInRow;
    int64_t index = (top + row) * matrix.columns + left + column;
    const uint64_t size = present > 0 ? matrix.rows * matrix.columns : 0;
#pragma unroll 1
    for (; row < rows; row += kRowStep, index += kRowStep * matrix.columns) {
      if (uint64_t(index) < size) {
        copy(tile.at(row, column), matrix.data + index);
      } else {
        *reinterpret_cast<uint4*>(tile.at(row, column)) = {};
      }
    }
  };
  if (matrix.in_vectors()) return for_rows([](T* to, const T* from) { copy_async(to, from); });
  for_rows([&](T* to, const T* from) { copy_elements(to, from, present); });
}

// Which rows of a matrix a thread's two rows of a tensor-core result are, and whether they exist.
struct Rows {
  int64_t index[2];
  bool exists[2];

  // The warp has the 16 rows from `top`, of those before `end`.
  static DPR_DEVICE Rows consecutive(int64_t top, int64_t end) {
    const int64_t upper = top + quad(), lower = upper + 8;
    return {{upper, lower}, {upper < end, lower < end}};
  }
};

// Where a thread's columns of a Slice are, in those rows of a matrix.
template <class T>
struct RowView {
  T* first[2];
  int present[2];  // columns from there on
  bool in_vectors;

  DPR_DEVICE RowView(const Matrix<T>& matrix, const Rows& rows) : in_vectors(matrix.in_vectors()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first[half] = opaque(matrix.at(rows.index[half], 8 * quad_lane()));
      present[half] = rows.exists[half] ? matrix.columns - 8 * quad_lane() : 0;
    }
  }
};

// 16 rows x 32 columns as four tensor-core results. Their columns are interleaved so that lane 4g + t holds
// columns 8t to 8t + 7 of rows g and g + 8, which it can move as vectors.
struct Slice {
  static constexpr int kColumns = 32;
  // The column that a row of slices keeps in column n of its j-th fragment.
  static DPR_DEVICE int column_of(int j, int n) { return j / 4 * 32 + n / 2 * 8 + j % 4 * 2 + n % 2; }

  FragC frag[4];

  DPR_DEVICE float& at(int half, int i) { return frag[i / 2].value[2 * half + i % 2]; }
};

// Calls body(half, i) for each of a thread's values in a Slice: row g + 8 * half, column 8t + i.
template <class Body>
DPR_DEVICE void for_slice(Body body) {
#pragma unroll
  for (int n = 0; n < 16; ++n) body(n / 8, n % 8);
}

// A Slice that is still in T, so that loading it waits for nothing.
template <class T>
struct PackedSlice {
  Run<T, 8> row[2];

  DPR_DEVICE Slice unpacked() const {
    Slice slice;
    for_slice([&](int half, int i) { slice.at(half, i) = row[half][i]; });
    return slice;
  }
};

// From the thread's first column, in each of its rows.
template <class T>
DPR_DEVICE Slice load_slice(const T* upper, const T* lower) {
  return PackedSlice<T>{{Run<T, 8>::at(upper), Run<T, 8>::at(lower)}}.unpacked();
}

template <class T, int kWidth>
DPR_DEVICE Slice load_slice(Tile<T, kWidth> tile, int top, int left) {
  const int column = left + 8 * quad_lane();
  return load_slice<T>(tile.at(top + quad(), column), tile.at(top + quad() + 8, column));
}

// Loads kCount slices side by side.
template <class T, int kCount>
DPR_DEVICE void load_slices(PackedSlice<T> (&slices)[kCount], const RowView<const T>& view, int left) {
  auto for_runs = [&](auto load) {
#pragma unroll
    for (int n = 0; n < 2 * kCount; ++n) {
      const int half = n % 2, column = left + n / 2 * Slice::kColumns;
      const T* from = view.first[half] + uint32_t(left) + n / 2 * Slice::kColumns;
      const int present = view.present[half];
      slices[n / 2].row[half] = column < present ? load(from, present - column) : Run<T, 8>{};
    }
  };
  if (view.in_vectors) return for_runs([](const T* from, int) { return Run<T, 8>::at(from); });
  for_runs([](const T* from, int present) { return Run<T, 8>::gather(from, present); });
}

template <class T>
DPR_DEVICE Slice load_slice(const RowView<const T>& view, int left) {
  PackedSlice<T> slices[1];
  load_slices(slices, view, left);
  return slices[0].unpacked();
}

// Calls body(half, the thread's 8 values of that row).
template <class Body>
DPR_DEVICE void for_runs(Slice slice, Body body) {
  float runs[2][8];
  for_slice([&](int half, int i) { runs[half][i] = slice.at(half, i); });
  body(0, runs[0]);
  body(1, runs[1]);
}

template <class T, int kWidth>
DPR_DEVICE void store_slice(Tile<T, kWidth> tile, int top, int left, const Slice& slice) {
  for_runs(slice, [&](int half, auto& run) {
    write(tile.at(top + quad() + 8 * half, left + 8 * quad_lane()), run);
  });
}

// Stores kCount slices side by side.
template <class T, int kCount>
DPR_DEVICE void store_slices(const RowView<T>& view, int left, const Slice (&slices)[kCount]) {
  auto for_all_runs = [&](auto store) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      for_runs(slices[n], [&](int half, auto& values) {
        T* to = view.first[half] + uint32_t(left) + n * Slice::kColumns;
        store(to, values, left + n * Slice::kColumns, view.present[half]);
      });
    }
  };
  if (view.in_vectors) {
    return for_all_runs([](T* to, auto& values, int column, int present) {
      const auto run = Run<T, 8>::of(values);
#pragma unroll
      for (int i = 0; i < 8; i += kInVector<T>) store_if(column < present, to + i, run.word + i);
    });
  }
  for_all_runs([](T* to, auto& values, int column, int present) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < present) to[i] = T(values[i]);
    }
  });
}

template <class T>
DPR_DEVICE void store_slice(const RowView<T>& view, int left, const Slice& slice) {
  store_slices<T, 1>(view, left, {slice});
}

}  // namespace dpr::cuda
