// Compiled without the sanitizers, for speed; so it checks the addresses that it is given by itself.
#include "emulator.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace shim {

Index threadIdx, blockIdx, blockDim, gridDim;
extern "C" {
Settings shim_settings{90, 227 * 1024, 0, 0};
// The last launches, for the tests to read and to clear.
int shim_launch_count = 0;
Launch shim_launches[16];
}

namespace {

constexpr int kMaxThreads = 256, kStackBytes = 256 * 1024 + 320;  // staggered across cache sets

enum class State { at_warp_barrier, at_block_barrier, done };

struct Copy {
  void* to;
  const void* from;
};

// What a lane brings to an instruction of the whole warp, and what it takes away.
struct Slot {
  uint32_t in[6];
  float c[4];
  bool multiplied;
};

struct Fiber {
  void* context[5];
  bool started;
  State state;
  int site;    // which barrier or instruction it waits at
  int parity;  // lanes alternate between two slots, so that none overwrites what another has yet to read
  Slot slots[2];
  std::vector<Copy> copies;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const char* fault;
char* shared;
std::map<void*, size_t> allowed_shared_bytes;
struct {
  Launch launch;
  void (*body)(void*, void*);
  void* args;
} current;

// Not swapcontext, which makes a system call each time. `noipa` makes callers assume every register is lost.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void wait(State state, int site) {
  Fiber& me = fibers[threadIdx.x];
  me.state = state, me.site = site;
  if (!__builtin_setjmp(me.context)) jump(scheduler);
}

void fiber_main() {
  for (;;) {
    current.body(current.launch.kernel, current.args);
    wait(State::done, 0);
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  static char stacks[kMaxThreads][kStackBytes];
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].started) jump(fibers[thread].context);
  fibers[thread].started = true;
  start_fiber();
}

// Ends the launch with an error, as a GPU would.
void require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  wait(State::done, 0);
}

void require_shared(const void* p) {
  require(uintptr_t(p) % 16 == 0, "misaligned address");
  require(p >= shared && static_cast<const char*>(p) + 16 <= shared + current.launch.shared_bytes,
          "address outside shared memory");
}

std::vector<int> in_order(int count, std::mt19937& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (shim_settings.order == 1) std::reverse(order.begin(), order.end());
  if (shim_settings.order > 1) std::shuffle(order.begin(), order.end(), random);
  return order;
}

bool together(const Fiber* first, int count) {
  auto alike = [&](const Fiber& f) { return f.state == first->state && f.site == first->site; };
  return std::all_of(first, first + count, alike);
}

// Each warp in turn runs all the way to the block's next barrier: as far ahead of the others as it can get.
void run_block(std::mt19937& random) {
  const int threads = current.launch.threads;
  do {
    for (int warp : in_order(threads / 32, random)) {
      const std::vector<int> lanes = in_order(32, random);
      do {
        for (int lane : lanes) {
          resume(32 * warp + lane);
          if (fault) return;
        }
        if (!together(fibers + 32 * warp, 32)) fault = "a warp's lanes wait at different instructions";
      } while (!fault && fibers[32 * warp].state == State::at_warp_barrier);
      if (fault) return;
    }
    if (!together(fibers, threads)) fault = "a block's threads wait at different barriers";
  } while (!fault && fibers[0].state != State::done);
}

// A lane's part in an instruction of the whole warp.
struct Exchange {
  Fiber* warp = fibers + threadIdx.x / 32 * 32;
  int lane = threadIdx.x % 32, parity = warp[lane].parity ^= 1;

  Slot& of(int other) const { return warp[other].slots[parity]; }
  Slot& mine() const { return of(lane); }
};

int site_of(const char* file, int line) { return int(uintptr_t(file) % 65521) * 1000 + line; }

float operand_value(Operand operand, uint32_t word, int half) {
  if (operand == Operand::tf32) return __builtin_bit_cast(float, word & 0xffffe000u);  // low bits are ignored
  const uint16_t bits = word >> 16 * half;
  return operand == Operand::f16 ? from_f16(bits) : from_bf16(bits);
}

float truncated(double exact) {
  const float nearest = exact;
  const bool too_large = std::isfinite(nearest) && std::fabs(double(nearest)) > std::fabs(exact);
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, nearest) - too_large);
}

// The layouts of mma.m16n8k8 and m16n8k16, as CUTLASS has them in cute/atom/mma_traits_sm80.hpp.
void multiply(const Exchange& exchange, Operand operand, int depth_words) {
  const int per_word = operand == Operand::tf32 ? 1 : 2;
  double a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4;
    const uint32_t* in = exchange.of(lane).in;
    for (int i = 0; i < depth_words / 4; ++i) {
      for (int half = 0; half < per_word; ++half) {
        const int k = (lane % 4 + 4 * i) * per_word + half;
        a[group][k] = operand_value(operand, in[2 * i], half);
        a[group + 8][k] = operand_value(operand, in[2 * i + 1], half);
        b[k][group] = operand_value(operand, in[4 + i], half);
      }
    }
  }
  for (int row = 0; row < 16; ++row) {
    double sums[8] = {};
    for (int k = 0; k < depth_words * per_word; ++k) {
      for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      float& c = exchange.of(row % 8 * 4 + column / 2).c[row / 8 * 2 + column % 2];
      c = truncated(c + sums[column]);  // tensor cores round their sums toward zero
    }
  }
}

}  // namespace

float from_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

uint16_t to_f16(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }

float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

uint16_t to_bf16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

const char* allow_shared_bytes(void* kernel, int bytes) {
  if (bytes > shim_settings.shared_limit) return "more shared memory than the GPU has";
  allowed_shared_bytes[kernel] = bytes;
  return nullptr;
}

const char* run(const Launch& launch, void (*body)(void*, void*), void* args) {
  if (launch.blocks == 0 || launch.blocks >> 31 || launch.threads % 32 || launch.threads > kMaxThreads) {
    return "invalid configuration";
  }
  if (launch.shared_bytes > size_t(shim_settings.shared_limit)) return "more shared memory than the GPU has";
  if (launch.shared_bytes > std::max<size_t>(48 * 1024, allowed_shared_bytes[launch.kernel])) {
    return "more shared memory than the kernel asked to be allowed";
  }
  shim_launches[shim_launch_count++ % 16] = launch;
  if (shim_settings.order < 0) return nullptr;
  current = {launch, body, args};
  gridDim.x = launch.blocks, blockDim.x = launch.threads;
  fault = nullptr;
  shared = static_cast<char*>(std::malloc(launch.shared_bytes));  // with AddressSanitizer's guards around it
  std::mt19937 random(shim_settings.order);
  for (int block : in_order(launch.blocks, random)) {
    blockIdx.x = block;
    std::memset(shared, 0xff, launch.shared_bytes);  // NaN in every type
    run_block(random);
    for (Fiber& fiber : fibers) {
      if (!fault && !fiber.copies.empty()) fault = "a thread ended with copies under way";
      fiber.parity = 0;
    }
    if (fault) break;
  }
  for (Fiber& fiber : fibers) {
    if (fault) fiber.started = false, fiber.copies.clear();
  }
  std::free(shared);
  return fault;
}

char* shared_memory() { return shared; }

void sync_block(const char* file, int line) { wait(State::at_block_barrier, site_of(file, line)); }

void sync_warp(const char* file, int line) { wait(State::at_warp_barrier, site_of(file, line)); }

float shuffle(unsigned lanes, float value, int source) {
  require(lanes == 0xffffffffu && source >= 0 && source < 32, "only whole warps shuffle here");
  const Exchange exchange;
  exchange.mine().c[0] = value;
  wait(State::at_warp_barrier, -1);
  return exchange.of(source).c[0];
}

// On sm_75 the data lands at once. Otherwise the target holds rubbish from now until the wait.
void copy_async(void* to, const void* from) {
  require_shared(to);
  require(uintptr_t(from) % 16 == 0, "misaligned address");
  require(!__asan_region_is_poisoned(const_cast<void*>(from), 16), "illegal address");
  std::memset(to, 0xff, 16);
  fibers[threadIdx.x].copies.push_back({to, from});
  if (shim_settings.capability < 80) wait_for_copies();
}

void wait_for_copies() {
  for (const Copy& copy : fibers[threadIdx.x].copies) std::memcpy(copy.to, copy.from, 16);
  fibers[threadIdx.x].copies.clear();
}

// A row is read as its lane arrives, since this instruction does not order other lanes' writes.
void load_matrices(uint32_t* words, int count, bool transposed, const void* row) {
  require_shared(row);
  const Exchange exchange;
  std::memcpy(exchange.mine().in, row, 16);
  wait(State::at_warp_barrier, -2);
  const int g = exchange.lane / 4, t = exchange.lane % 4;
  for (int m = 0; m < count; ++m) {
    auto at = [&](int r, int c) { return exchange.of(8 * m + r).in[c / 2] >> c % 2 * 16 & 0xffffu; };
    words[m] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

uint32_t transpose_matrix(uint32_t word) {
  const Exchange exchange;
  exchange.mine().in[0] = word;
  wait(State::at_warp_barrier, -4);
  const int g = exchange.lane / 4, t = exchange.lane % 4;
  auto at = [&](int r) { return exchange.of(4 * r + g / 2).in[0] >> g % 2 * 16 & 0xffffu; };
  return at(2 * t) | at(2 * t + 1) << 16;
}

void mma(Operand operand, int depth_words, float* c, const uint32_t* a, const uint32_t* b) {
  require(shim_settings.capability >= 80 || depth_words == 4, "illegal instruction");
  const Exchange exchange;
  Slot& mine = exchange.mine();
  for (int i = 0; i < depth_words / 2; ++i) mine.in[i] = a[i];
  for (int i = 0; i < depth_words / 4; ++i) mine.in[4 + i] = b[i];
  for (int i = 0; i < 4; ++i) mine.c[i] = c[i];
  mine.multiplied = false;
  wait(State::at_warp_barrier, -3);
  // The first lane to wake works for them all.
  if (!std::exchange(exchange.of(0).multiplied, true)) multiply(exchange, operand, depth_words);
  for (int i = 0; i < 4; ++i) c[i] = mine.c[i];
}

}  // namespace shim
