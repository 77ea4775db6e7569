// Every instruction that plain C++ cannot spell, each behind a thin wrapper. The host tests replace this
// file and cuda_runtime.h, and nothing else, so logic does not belong here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define DPR_DEVICE __device__ __forceinline__
#define DPR_DEVICE_CALLED inline __device__ __noinline__
#if __CUDA_ARCH__ >= 800
#define DPR_AMPERE 1
#else
#define DPR_AMPERE 0
#endif

namespace dpr::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;

// False on sm_75, which lacks the bf16 and TF32 products and the fp16 product of depth 16.
DPR_DEVICE constexpr bool has_ampere_mma() { return DPR_AMPERE; }

DPR_DEVICE char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

DPR_DEVICE uint32_t shared_address(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }

// Two floats rounded into one word, the first in its low half; and back.
DPR_DEVICE uint32_t pack_pair(Half, float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

DPR_DEVICE uint32_t pack_pair(BFloat, float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

DPR_DEVICE float2 unpack_pair(Half, uint32_t word) {
  return {__half2float(__ushort_as_half(word)), __half2float(__ushort_as_half(word >> 16))};
}

DPR_DEVICE float2 unpack_pair(BFloat, uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

// The same number, but what is computed from it cannot be hoisted out of a loop, to tie up registers there.
DPR_DEVICE int64_t pinned(int64_t number) {
  asm volatile("" : "+l"(number));
  return number;
}

// The same address. nvcc cannot see how it was made, so it cannot redo part of that at every step of a loop.
template <class T>
DPR_DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// No load is scheduled across this. It costs one instruction, and orders nothing that the kernels rely on.
DPR_DEVICE void hold_back_loads() { __syncwarp(); }

DPR_DEVICE uint32_t round_to_tf32(uint32_t bits) {
#if DPR_AMPERE
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// These three are good to 2 ulp, and flush subnormal numbers to zero.
DPR_DEVICE float fast_exp2(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

DPR_DEVICE float fast_reciprocal(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

DPR_DEVICE float fast_rsqrt(float v) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// if (condition) sum += a * b. Given a C++ `if`, nvcc repeats the operands' conversions inside each one.
DPR_DEVICE void multiply_add_if(uint32_t condition, float (&sum)[4], const float (&a)[4],
                                const float (&b)[4]) {
  asm("{ .reg .pred p; setp.ne.u32 p, %12, 0;"
      "  @p fma.rn.f32 %0, %4, %8, %0;  @p fma.rn.f32 %1, %5, %9, %1;"
      "  @p fma.rn.f32 %2, %6, %10, %2; @p fma.rn.f32 %3, %7, %11, %3; }"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "f"(a[0]), "f"(a[1]), "f"(a[2]), "f"(a[3]), "f"(b[0]), "f"(b[1]), "f"(b[2]), "f"(b[3]),
        "r"(condition));
}

// if (condition) store 16 bytes to global memory. Given a C++ `if`, nvcc branches around the words' making.
DPR_DEVICE void store_if(bool condition, void* to, const uint32_t* w) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(uint32_t(condition)), "l"(__cvta_generic_to_global(to)), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3]));
}

// Starts a copy of 16 bytes from global to shared memory. It passes L1 by, which leaves L1 to the weights.
DPR_DEVICE void copy_async(void* to, const void* from) {
#if DPR_AMPERE
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
DPR_DEVICE void wait_for_copies() {
#if DPR_AMPERE
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Loads 8 x 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m; word m of lane 4g + t then
// holds columns 2t and 2t + 1 of that matrix's row g or, transposed, rows 2t and 2t + 1 of its column g.
DPR_DEVICE void load_matrices(uint32_t (&w)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(row))
               : "memory");
}

DPR_DEVICE void load_matrices_transposed(uint32_t (&w)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(row))
               : "memory");
}

DPR_DEVICE void load_matrices_transposed(uint32_t (&w)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(w[0]), "=r"(w[1])
               : "r"(shared_address(row))
               : "memory");
}

// Transposes one such matrix from register to register.
DPR_DEVICE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// c += a @ b on the tensor cores; mma.cuh has the layouts.
DPR_DEVICE void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

#if DPR_AMPERE
#define DPR_MMA(name, shape, type)                                                                \
  DPR_DEVICE void name(float(&c)[4], const uint32_t(&a)[4], const uint32_t(&b)[2]) {              \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                  \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));             \
  }
#else
#define DPR_MMA(name, shape, type) \
  DPR_DEVICE void name(float(&)[4], const uint32_t(&)[4], const uint32_t(&)[2]) { __trap(); }
#endif
DPR_MMA(mma_f16, "m16n8k16", "f16")
DPR_MMA(mma_bf16, "m16n8k16", "bf16")
DPR_MMA(mma_tf32, "m16n8k8", "tf32")
#undef DPR_MMA

}  // namespace dpr::cuda
