// The backward pass: pack the parameters; go back to dh; from dh to dx and to the weights; add up the sums.
#include "cuda/launch.h"
#include "dpr/cuda/backward_finish.cuh"
#include "dpr/cuda/backward_input.cuh"
#include "dpr/cuda/backward_weights.cuh"

namespace dpr::cuda {

// Both users of dh share a launch. The weights' blocks are long and bound by the tensor cores, so they go
// first, and the short, memory-bound blocks of dx fill in around them.
template <class T, class Operand>
__global__ void __launch_bounds__(kThreads, blocks_in_sm(sizeof(Stored<Operand>)))
    context_kernel(const __grid_constant__ BackwardArgs args) {
  const int block = blockIdx.x, weight_blocks = WeightGradient<T, Operand>::blocks(args.plan);
  if (block < weight_blocks) {
    WeightGradient<T, Operand>::run(args.plan, args.call, block);
  } else {
    InputGradient<T, Operand>::run(args.plan, args.call, block - weight_blocks);
  }
}

void run_backward(const Backward& call, const Plan& plan, cudaStream_t stream) {
  const BackwardArgs args{plan, call};
  run_pack(call.params, plan, stream);
  with_types<false>(plan, [&](auto zero, auto operand) {
    using T = decltype(zero);
    using Operand = decltype(operand);
    using Weights = WeightGradient<T, Operand>;
    using Input = InputGradient<T, Operand>;
    const int sums_bytes = plan.warp_sums ? 0 : plan.warp_sums_bytes();
    const Grid routing_grid{plan.routing_blocks, kThreads, sums_bytes, plan.gpu.shared_limit};
    launch("routing_kernel", routing_kernel<T, Operand>, routing_grid, stream, args);

    constexpr int kBytes = max_of(Weights::kBytes, Input::kBytes);
    static_assert(kBytes <= kSharedBytesOnEveryGpu);
    const Grid grid{Weights::blocks(plan) + (call.dx ? Input::blocks(plan) : 0), kThreads, kBytes};
    if (grid.blocks) launch("context_kernel", context_kernel<T, Operand>, grid, stream, args);
  });

  const Params& grads = call.grads;
  if (plan.lag_sums || grads.centroids.data || grads.basis.data || grads.tau.data || grads.gamma.data) {
    static_assert((kMaxWidth + 1) * kMaxContext * 4 <= kSharedBytesOnEveryGpu);
    const int blocks = call.shape.patterns + 1 + call.shape.channels;
    const int bytes = (plan.lags + 1) * plan.padded_context() * 4;
    launch("finish_kernel", finish_kernel, {blocks, kFinishThreads, bytes}, stream, args);
  }
}

}  // namespace dpr::cuda
