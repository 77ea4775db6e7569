// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace dpr::cuda {

constexpr int kSharedBytesOnEveryGpu = 64 * 1024;  // all that sm_75 gives a block
constexpr int kSharedBytesWithoutOptIn = 48 * 1024;

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
  int shared_limit = kSharedBytesOnEveryGpu;  // the most that the kernel ever asks of this GPU
};

template <class Args>
void launch(const char* name, void (*kernel)(Args), Grid grid, cudaStream_t stream, Args args) {
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) {
    // Always the same limit, so that another thread's call cannot lower it before this launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_limit), name);
  }
  void* pointers[] = {&args};
  const dim3 blocks(unsigned(grid.blocks)), threads(grid.threads);
  // Older toolkits take a `const T*`, from which a function's type cannot be deduced.
  check(cudaLaunchKernel<void(Args)>(kernel, blocks, threads, pointers, grid.shared_bytes, stream), name);
}

}  // namespace dpr::cuda
