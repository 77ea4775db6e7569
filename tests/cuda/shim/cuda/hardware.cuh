// Stands in for csrc/cuda/hardware.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>

#define DPR_DEVICE inline
#define DPR_DEVICE_CALLED inline

namespace dpr::cuda {

template <uint16_t (*kEncode)(float), float (*kDecode)(uint16_t)>
struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) : bits(kEncode(value)) {}
  explicit operator float() const { return kDecode(bits); }

  friend uint32_t pack_pair(Float16, float low, float high) { return kEncode(low) | kEncode(high) * 65536u; }
  friend float2 unpack_pair(Float16, uint32_t word) { return {kDecode(word), kDecode(word >> 16)}; }
};

using Half = Float16<shim::to_f16, shim::from_f16>;
using BFloat = Float16<shim::to_bf16, shim::from_bf16>;

using shim::copy_async, shim::shared_memory, shim::transpose_matrix, shim::wait_for_copies;

inline bool has_ampere_mma() { return shim::shim_settings.capability >= 80; }

inline int64_t pinned(int64_t number) { return number; }
inline void hold_back_loads() {}

template <class T>
T* opaque(T* global) {
  return global;
}

inline uint32_t round_to_tf32(uint32_t bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fffffffu : (bits + 0x1000u) & 0xffffe000u;
}

inline float flushed(float v) { return fabsf(v) < FLT_MIN ? 0.0f : v; }
inline float fast_exp2(float v) { return flushed(exp2f(v)); }
inline float fast_reciprocal(float v) { return flushed(1.0f / flushed(v)); }
inline float fast_rsqrt(float v) { return 1.0f / sqrtf(flushed(v)); }

inline void multiply_add_if(uint32_t condition, float (&sum)[4], const float (&a)[4], const float (&b)[4]) {
  for (int i = 0; condition && i < 4; ++i) sum[i] += a[i] * b[i];
}

inline void store_if(bool condition, void* to, const uint32_t* w) {
  if (condition) *static_cast<uint4*>(to) = {w[0], w[1], w[2], w[3]};
}

inline void load_matrices(uint32_t (&w)[4], const void* row) { shim::load_matrices(w, 4, false, row); }

template <int kCount>
void load_matrices_transposed(uint32_t (&words)[kCount], const void* row) {
  shim::load_matrices(words, kCount, true, row);
}

inline void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  shim::mma(shim::Operand::f16, 4, c, a, &b);
}

inline void mma_f16(float* c, const uint32_t* a, const uint32_t* b) {
  shim::mma(shim::Operand::f16, 8, c, a, b);
}

inline void mma_bf16(float* c, const uint32_t* a, const uint32_t* b) {
  shim::mma(shim::Operand::bf16, 8, c, a, b);
}

inline void mma_tf32(float* c, const uint32_t* a, const uint32_t* b) {
  shim::mma(shim::Operand::tf32, 8, c, a, b);
}

}  // namespace dpr::cuda
