// A GPU on one host thread. Blocks run one after another, and each of their threads is a fiber that runs
// until it has to wait for others. So the order of threads is ours to choose, and a race shows every time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shim {

struct Index {
  unsigned x;
  explicit Index(unsigned x = 0) : x(x) {}
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

struct Launch {
  void* kernel;
  unsigned blocks, threads;
  size_t shared_bytes;
  void* stream;
};

// Set by the tests, through ctypes.
struct Settings {
  int capability;    // 75 has fewer instructions
  int shared_limit;  // bytes that a block may ask for
  int order;         // of blocks, warps and lanes: 0 rising, 1 falling, more a shuffle's seed, -1 no run
  int bug;           // which of bugs.py's switches is on, or 0
};
extern "C" Settings shim_settings;

// Both return an error's message, or null.
const char* allow_shared_bytes(void* kernel, int bytes);
const char* run(const Launch& launch, void (*body)(void* kernel, void* args), void* args);

char* shared_memory();
void sync_block(const char* file, int line);
void sync_warp(const char* file, int line);
float shuffle(unsigned lanes, float value, int source);
void copy_async(void* to, const void* from);
void wait_for_copies();
void load_matrices(uint32_t* words, int count, bool transposed, const void* row);
uint32_t transpose_matrix(uint32_t word);

float from_f16(uint16_t bits);
float from_bf16(uint16_t bits);
uint16_t to_f16(float value);
uint16_t to_bf16(float value);

enum class Operand { f16, bf16, tf32 };
// `depth_words` is 8, or 4 for the half-depth fp16 product.
void mma(Operand operand, int depth_words, float* c, const uint32_t* a, const uint32_t* b);

}  // namespace shim
