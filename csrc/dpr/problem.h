// One DPR call as plain structs, shared by the CPU and CUDA kernels.
//
//   z  = concat_i dwconv(x, conv_weight[i], conv_bias[i])      [N, L, n*d]
//   h  = z @ proj_weight.T + proj_bias                         [N, L, d_c]   the pre-activation
//   pi = softmax(tau * normalize(gelu(h)) @ normalize(centroids).T)   [N, L, K]
//   y  = x * (1 + gamma * (pi @ basis))                        [N, L, d]
#pragma once

#include "common/array.h"

namespace dpr {

constexpr int kMaxBranches = 8;
constexpr float kNormEps = 1e-12f;  // as F.normalize

struct Shape {
  int64_t sequences;  // N
  int64_t length;     // L
  int channels;       // d
  int context;        // d_c
  int patterns;       // K
  int branches;       // n
  int width[kMaxBranches];
  bool causal;
  DType dtype;      // of x, y, dy and dx
  int top_k;        // how many patterns a token keeps; 0 for all
  int64_t history;  // rows of x before each sequence's L, which only the convolutions read; causal forward
  // Only the CPU kernels read these two.
  int64_t boundaries;  // how many entries cu_seqlens has; 0 unless the one row of x holds packed sequences
  bool bf16_products;  // whether the projection's products may round their operands to bf16

  DPR_INLINE int64_t tokens() const { return sequences * length; }
  // How many earlier positions a branch sees. Even widths lean right, as "same" padding does.
  DPR_INLINE int left(int branch) const { return causal ? width[branch] - 1 : (width[branch] - 1) / 2; }
};

// An [N, L, d] input, with strides in elements.
struct Strided {
  const void* data;
  int64_t sequence, position, channel;
};

// Contiguous int32 or int64 values.
struct Offsets {
  const void* data;
  bool is_int64;
};

// The parameters, or their gradients.
struct Params {
  Array conv_weight[kMaxBranches];  // [d, k_i]
  Array conv_bias[kMaxBranches];    // [d]
  Array proj_weight;                // [d_c, n*d]
  Array proj_bias;                  // [d_c]
  Array centroids;                  // [K, d_c]
  Array basis;                      // [K, d]
  Array tau, gamma;
};

struct Forward {
  Shape shape;
  Params params;
  Strided x;
  void* y;
  float* routing;       // or null
  float* preact;        // or null
  const uint8_t* mask;  // [N, history + L], 0 for padding; or null
  Offsets cu_seqlens;   // [boundaries]; the kernel checks its values
};

struct Backward {
  Shape shape;
  Params params;
  Strided x;
  const float* preact;
  Strided dy;
  const float* drouting;  // or null
  void* dx;               // or null
  Params grads;
  const uint8_t* mask;  // as in Forward
  Offsets cu_seqlens;   // likewise
};

}  // namespace dpr
