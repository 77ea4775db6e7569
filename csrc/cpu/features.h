// What the running CPU does with bf16.
#pragma once

#include "common/array.h"

// Older compilers know neither the instructions nor how to ask for them.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define DPR_KNOWS_BF16 1
#else
#define DPR_KNOWS_BF16 0
#endif

namespace dpr {

#if DPR_KNOWS_BF16
DPR_INLINE bool has_bf16_instructions() { return __builtin_cpu_supports("avx512bf16"); }
// vdpbf16ps does twice the work of an FMA in the same time on Zen 5, but half as much on Emerald Rapids.
DPR_INLINE bool bf16_is_faster() { return has_bf16_instructions() && __builtin_cpu_is("amd"); }
#else
DPR_INLINE bool has_bf16_instructions() { return false; }
DPR_INLINE bool bf16_is_faster() { return false; }
#endif

}  // namespace dpr
