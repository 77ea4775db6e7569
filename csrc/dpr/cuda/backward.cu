// The backward pass: pack the parameters; go back to dh; from dh to dx and to the weights; add up the sums.
#include "cuda/launch.h"
#include "dpr/cuda/backward_finish.cuh"
#include "dpr/cuda/backward_input.cuh"
#include "dpr/cuda/backward_weights.cuh"

namespace dpr::cuda {

// Float operands need more registers than three blocks an SM would leave them.
template <class T>
constexpr int kContextBlocksInSm = sizeof(Gradient<T>) == 2 ? 3 : 2;

// Both users of dh share a launch. The weights' blocks are long and bound by the tensor cores, so they go
// first, and the short, memory-bound blocks of dx fill in around them.
template <class T>
__global__ void __launch_bounds__(kThreads, kContextBlocksInSm<T>)
    context_kernel(const __grid_constant__ BackwardArgs args) {
  const int block = blockIdx.x, weight_blocks = WeightGradient<T>::blocks(args.plan);
  if (block < weight_blocks) {
    WeightGradient<T>::run(args.plan, args.call, block);
  } else {
    InputGradient<T>::run(args.plan, args.call, block - weight_blocks);
  }
}

void run_backward(const Backward& call, const Plan& plan, cudaStream_t stream) {
  const BackwardArgs args{plan, call};
  run_pack(call.params, plan, stream);
  with_element_type(call.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kContextBytes = max_of(WeightGradient<T>::kBytes, InputGradient<T>::kBytes);
    static_assert(kRoutingBytes<T> <= kMaxSharedBytes && kContextBytes <= kMaxSharedBytes);
    const Grid routing_grid{plan.routing_blocks, kThreads, kRoutingBytes<T>};
    launch("routing_kernel", routing_kernel<T>, routing_grid, stream, args);
    const int64_t blocks = WeightGradient<T>::blocks(plan) + (call.dx ? InputGradient<T>::blocks(plan) : 0);
    if (blocks) launch("context_kernel", context_kernel<T>, {blocks, kThreads, kContextBytes}, stream, args);
  });

  const Params& grads = call.grads;
  if (plan.lag_sums || grads.centroids.data || grads.basis.data || grads.tau.data || grads.gamma.data) {
    static_assert((kMaxWidth + 1) * kMaxContext * 4 <= kMaxSharedBytes);
    const int blocks = call.shape.patterns + 1 + call.shape.channels;
    const int bytes = (plan.lags + 1) * plan.padded_context() * 4;
    launch("finish_kernel", finish_kernel, {blocks, kFinishThreads, bytes}, stream, args);
  }
}

}  // namespace dpr::cuda
