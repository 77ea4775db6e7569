// The solver on a GPU: one launch each way, and a block for each problem.
//
// The block stages its problem in shared memory once. Each thread then takes an equal run of the supports of
// each size, so a warp's lanes always factor systems of one size, and no thread has more to do than another.
// A tree over the threads' bests picks the winner, in the order that a lone thread would have met them.
#include <stdexcept>

#include "cuda/hardware.cuh"
#include "cuda/launch.h"
#include "ridge/cuda.h"
#include "ridge/backward.h"

namespace dpr::ridge {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kSupportsPerThread = 16;  // finding a run's first support costs about as much as trying a few
// Up to here a factor fits in the 1 KB of stack that the driver keeps for each thread in any case.
constexpr int kLargestInDefaultStack = 8;
constexpr int64_t kMaxBlocks = 0x7fffffff;

using Order = Ordering<kMaxGpuExperts>;
using Scratch = Adjoint<kMaxGpuExperts, kMaxSupport>;

struct Block {
  DPR_DEVICE int rank() const { return threadIdx.x; }
  DPR_DEVICE int size() const { return blockDim.x; }
  DPR_DEVICE void sync() const { __syncthreads(); }
  DPR_DEVICE bool any(bool condition) const { return condition; }  // a thread is a single lane
  DPR_DEVICE bool interrupted(int) const { return false; }
};

struct Entry {
  double score;
  int turn;  // the support's size, then its thread: the order of a lone thread's search
};

struct Launch {
  Call call;
  int64_t first;  // the problem of block 0
};

// Shared memory holds the ordering, the staged problem, and then what the kernel adds.
struct Shared {
  Order& order;
  Staged<double> problem;
  void* rest;

  DPR_DEVICE explicit Shared(int experts)
      : order(*reinterpret_cast<Order*>(cuda::shared_memory())),
        problem{reinterpret_cast<double*>(&order + 1)},
        rest(problem.data + problem.size(experts)) {}

  static int bytes(int experts) { return sizeof(Order) + sizeof(double) * Staged<double>::size(experts); }
};

template <int kMost>
__global__ void __launch_bounds__(kMaxThreads) search_kernel(const __grid_constant__ Launch launch) {
  const Call& call = launch.call;
  const int64_t n = launch.first + blockIdx.x;
  const Block block;
  const Shared shared(call.experts);
  const bool finite = stage(call, n, block, shared.order, shared.problem);
  DPR_ROLLED for (int i = block.rank(); i < call.experts; i += block.size())
      call.w.set(finite ? 0 : kNaN, n, i);
  if (!finite) return;

  Best<double, kMost> best{};
  search<kMost <= kLargestUnrolled ? kMost : 0>(shared.problem, call.experts, call.k, block, best);

  Entry* entries = static_cast<Entry*>(shared.rest);
  const int size = int(best.size), turn = size * kMaxThreads + block.rank();
  entries[block.rank()] = {best.score, turn};
  block.sync();
  for (int half = block.size() / 2; half > 0; half /= 2) {
    if (block.rank() < half) {
      const Entry mine = entries[block.rank()], other = entries[block.rank() + half];
      const bool loses = other.score < mine.score || (other.score == mine.score && other.turn < mine.turn);
      if (loses) entries[block.rank()] = other;
    }
    block.sync();
  }
  if (entries[0].turn != turn) return;
  DPR_ROWS(kMost) for (int i = 0; i < kMost; ++i) {
    if (i < size) call.w.set(best.weight[i], n, shared.order.expert[int(best.place[i])]);
  }
}

__global__ void __launch_bounds__(32) gradient_kernel(const __grid_constant__ Launch launch) {
  const Shared shared(launch.call.experts);
  Scratch& adjoint = *static_cast<Scratch*>(shared.rest);
  differentiate(launch.call, launch.first + blockIdx.x, Block{}, shared.order, shared.problem, adjoint);
}

void run(const char* name, void (*kernel)(Launch), const Call& call, int threads, int rest_bytes,
         cudaStream_t stream) {
  if (call.experts > kMaxGpuExperts || call.is_dense()) {
    throw std::invalid_argument("E or k is past what the GPU solver was built for");
  }
  for (int64_t first = 0; first < call.problems; first += kMaxBlocks) {
    const cuda::Grid grid{min_of(call.problems - first, kMaxBlocks), threads,
                          Shared::bytes(call.experts) + rest_bytes};
    cuda::launch(name, kernel, grid, stream, Launch{call, first});
  }
}

}  // namespace

void run_forward(const Call& call, cudaStream_t stream) {
  int threads = 32;
  while (threads < kMaxThreads && threads * kSupportsPerThread < call.supports()) threads *= 2;
  auto kernel = search_kernel<kMaxSupport>;
  if (call.k <= kLargestInDefaultStack) kernel = search_kernel<kLargestInDefaultStack>;
  if (call.k <= kLargestUnrolled) kernel = search_kernel<kLargestUnrolled>;
  run("the ridge search", kernel, call, threads, threads * sizeof(Entry), stream);
}

void run_backward(const Call& call, cudaStream_t stream) {
  run("the ridge gradient", gradient_kernel, call, 32, sizeof(Scratch), stream);
}

}  // namespace dpr::ridge
