// Elementwise maths on several vectors at once.
//
// A polynomial is one long chain of dependent instructions, more than a core can look past. Written on a
// Bundle, independent chains come out interleaved, and keep the FMA units busy.
#pragma once

#include "cpu/simd.h"

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
#error "Take -ffast-math, -Ofast and -funsafe-math-optimizations out of CXXFLAGS: they break exp2's rounding."
#endif

namespace dpr::DPR_ISA {

struct Bundle {
  static constexpr int kSize = 4;  // as many as 16 registers allow
  Vec part[kSize];
};

DPR_INLINE Vec part(const Bundle& bundle, int i) { return bundle.part[i]; }
DPR_INLINE float part(float scalar, int) { return scalar; }

// f applied vector by vector; an argument may also be a float.
template <class F, class... Arguments>
DPR_INLINE Bundle each(F f, const Arguments&... arguments) {
  Bundle result;
  DPR_UNROLL for (int i = 0; i < Bundle::kSize; ++i) result.part[i] = f(part(arguments, i)...);
  return result;
}

template <class A, class B>
using IfBundle = std::enable_if_t<std::is_same_v<A, Bundle> || std::is_same_v<B, Bundle>, Bundle>;

template <class A, class B>
DPR_INLINE IfBundle<A, B> operator+(const A& a, const B& b) {
  return each([](auto x, auto y) DPR_LAMBDA { return x + y; }, a, b);
}

template <class A, class B>
DPR_INLINE IfBundle<A, B> operator-(const A& a, const B& b) {
  return each([](auto x, auto y) DPR_LAMBDA { return x - y; }, a, b);
}

template <class A, class B>
DPR_INLINE IfBundle<A, B> operator*(const A& a, const B& b) {
  return each([](auto x, auto y) DPR_LAMBDA { return x * y; }, a, b);
}

DPR_INLINE Bundle if_negative(const Bundle& test, const Bundle& then, const Bundle& otherwise) {
  return each([](Vec t, Vec a, Vec b) DPR_LAMBDA { return t < 0.0f ? a : b; }, test, then, otherwise);
}

DPR_INLINE Bundle load_bundle(const float* from) {
  Bundle bundle;
  DPR_UNROLL for (int i = 0; i < Bundle::kSize; ++i) bundle.part[i] = load(from + i * kLanes);
  return bundle;
}

DPR_INLINE void store(float* to, const Bundle& bundle) {
  DPR_UNROLL for (int i = 0; i < Bundle::kSize; ++i) store(to + i * kLanes, bundle.part[i]);
}

constexpr Index kBundleFloats = Bundle::kSize * kLanes;

struct Math {
  static DPR_INLINE Bundle abs(const Bundle& v) { return each(DPR_ISA::abs, v); }

  static DPR_INLINE Bundle reciprocal(const Bundle& v) {
    return each([](Vec x) DPR_LAMBDA { return 1.0f / x; }, v);
  }

  // For v <= 0 or NaN; relative error 2e-7. Gives 0 for v under -126.5, as denormals are slow.
  static DPR_INLINE Bundle exp2(const Bundle& unbounded) {
    // Adding this leaves round(v) plus the exponent bias in the low bits.
    constexpr float kRounder = 12582912.0f + 127.0f;
    const Bundle v = each([](Vec x) DPR_LAMBDA { return x < -127.0f ? splat(-127.0f) : x; }, unbounded);
    const Bundle shifted = v + kRounder;
    const Bundle r = v - (shifted - kRounder);
    Bundle p = 1.326474226e-03f * r + 9.671517976e-03f;  // minimax for 2^r on [-1/2, 1/2]
    p = p * r + 5.550733757e-02f;
    p = p * r + 2.402224200e-01f;
    p = p * r + 6.931469776e-01f;
    p = p * r + 1.0f;
    return p * each([](Vec x) DPR_LAMBDA { return Vec(BitsVec(x) << 23); }, shifted);
  }
};

}  // namespace dpr::DPR_ISA
