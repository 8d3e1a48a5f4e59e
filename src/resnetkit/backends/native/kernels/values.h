// The type that maps are stored in, and the instruction that matrix products are made of.
//
//   precision   maps       factors of products   sums
//   fp32        float      float                 float
//   BF16        bfloat16   bfloat16              float
//   INT16       float      16-bit integers       32-bit integers, then scaled to float
//
// Everything else is computed in float. Processors multiply 16-bit values two at a time: each
// 32-bit lane holds a group of two, and an instruction adds both products to that lane's sum. So a
// matrix product takes its depth in groups, which with floats are single values. A group is kept in
// the bits of a float, and nothing but `multiply_add` does arithmetic on it. factors.h makes them.
#pragma once

#include "vector.h"

using WordVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));
typedef uint16_t UnalignedHalfVec __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
typedef uint32_t Word __attribute__((may_alias, aligned(2)));
constexpr int kHalfBits = 16;

// One group in every lane.
INLINE Vec broadcast_group(const void* from) {
    return (Vec)(WordVec{} + *static_cast<const Word*>(from));
}

#if defined(BF16)  // a bfloat16 is the upper half of a float

using Value = uint16_t;
using Sums = Vec;
constexpr int kGroup = 2;
constexpr bool kScaled = false;

#if defined(__AVX512BF16__)
#include <immintrin.h>

INLINE WordVec widen(HalfVec values) {
    return (WordVec)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)values);
}
INLINE HalfVec rounded(Vec x) { return (HalfVec)_mm512_cvtneps_pbh(x); }
INLINE Sums multiply_add(Sums sums, Vec left, Vec right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)left, (__m512bh)right);
}

#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>

INLINE WordVec widen(HalfVec values) { return vmovl_u16(values); }
INLINE HalfVec rounded(Vec x) { return vreinterpret_u16_bf16(vcvt_bf16_f32(x)); }
INLINE Sums multiply_add(Sums sums, Vec left, Vec right) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(left), vreinterpretq_bf16_f32(right));
}

#else  // the same arithmetic, for a processor without bf16

INLINE WordVec widen(HalfVec values) { return __builtin_convertvector(values, WordVec); }

// To the nearest value, and from a tie to the even one.
INLINE HalfVec rounded(Vec x) {
    constexpr uint32_t kUnderHalf = 0x7fff, kNan = 0x7fc0;
    const WordVec bits = (WordVec)x;
    const WordVec nearest = (bits + kUnderHalf + (bits >> kHalfBits & 1)) >> kHalfBits;
    return __builtin_convertvector(x == x ? nearest : WordVec{} + kNan, HalfVec);
}

INLINE Sums multiply_add(Sums sums, Vec left, Vec right) {
    auto first = [](Vec groups) { return (Vec)((WordVec)groups << kHalfBits); };
    auto second = [](Vec groups) { return (Vec)((WordVec)groups >> kHalfBits << kHalfBits); };
    return sums + first(left) * first(right) + second(left) * second(right);
}

#endif

INLINE WordVec load_bits(const Value* from) {
    return widen(*reinterpret_cast<const UnalignedHalfVec*>(from));
}
INLINE Vec load(const Value* from) { return (Vec)(load_bits(from) << kHalfBits); }
INLINE void store(Value* to, Vec value) {
    *reinterpret_cast<UnalignedHalfVec*>(to) = rounded(value);
}

INLINE Vec group(Vec first, Vec second) {
    return (Vec)(widen(rounded(first)) | widen(rounded(second)) << kHalfBits);
}
INLINE Vec load_group(const float* first, const float* second) {
    return group(load(first), load(second));
}
INLINE Vec load_group(const Value* first, const Value* second) {
    return (Vec)(load_bits(first) | load_bits(second) << kHalfBits);
}

#elif defined(INT16)

using Value = float;
using Sums = IntVec;
constexpr int kGroup = 2;
constexpr bool kScaled = true;

// This is assembly because a compiler may reorder sums of integers, and then runs out of registers.
INLINE Sums multiply_add(Sums sums, Vec left, Vec right) {
#if defined(__AVX512VNNI__)
    asm volatile("vpdpwssd %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif defined(__AVXVNNI__)
    asm volatile("%{vex%} vpdpwssd %1, %2, %0" : "+x"(sums) : "x"(left), "x"(right));
#else
    Sums products;
    asm volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0"
                 : "+x"(sums), "=x"(products)
                 : "x"(left), "x"(right));
#endif
    return sums;
}

#else

using Value = float;
using Sums = Vec;
constexpr int kGroup = 1;
constexpr bool kScaled = false;

INLINE Sums multiply_add(Sums sums, Vec left, Vec right) { return sums + left * right; }

#endif

constexpr int kValuesPerFloat = sizeof(float) / sizeof(Value);
