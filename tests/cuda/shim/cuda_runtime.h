// Stands in for CUDA's own header, so that g++ compiles the kernels and their launch code unchanged.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>

#include "emulator.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define CUDART_VERSION 13000

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using dim3 = shim::Index;
using shim::blockDim, shim::blockIdx, shim::gridDim, shim::threadIdx;

#define __syncthreads() shim::sync_block(__FILE__, __LINE__)
#define __syncwarp() shim::sync_warp(__FILE__, __LINE__)
#define __uint_as_float(bits) __builtin_bit_cast(float, uint32_t(bits))
#define __float_as_uint(value) __builtin_bit_cast(uint32_t, float(value))
#define __fmul_rn(a, b) ((a) * (b))
#define __popc(word) __builtin_popcount(word)
#define __ldg(pointer) (*(pointer))
#define __shfl_sync(lanes, value, source) shim::shuffle(lanes, value, source)
#define __shfl_xor_sync(lanes, value, flip) shim::shuffle(lanes, value, threadIdx.x % 32 ^ (flip))

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;  // its own message
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = shim::shim_settings.shared_limit;
  return cudaSuccess;
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

template <class Args>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Args), cudaFuncAttribute, int bytes) {
  return shim::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
}

template <class Args>
Args argument_of(void (*kernel)(Args));

template <class Kernel>
cudaError_t cudaLaunchKernel(const Kernel* kernel, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  using Args = decltype(argument_of(kernel));
  static_assert(sizeof(Args) <= 4096, "a kernel's parameters are limited to 4 KB");
  const shim::Launch launch{reinterpret_cast<void*>(kernel), blocks.x, threads.x, shared_bytes, stream};
  return shim::run(launch, [](void* kernel, void* args) {
    reinterpret_cast<void (*)(Args)>(kernel)(*static_cast<Args*>(args));
  }, arguments[0]);
}
