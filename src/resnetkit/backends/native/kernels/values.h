// The type that maps are stored in and that matrix products multiply: float, or bfloat16 if BF16 is
// defined.
//
// Everything else is computed in float, and products are summed in float. A bfloat16 is the upper
// half of a float. Processors multiply them two at a time: each 32-bit lane holds a group of two
// values, and an instruction adds both products to that lane's sum. So a matrix product takes its
// depth in groups, which with floats are single values. A group is kept in the bits of a float, and
// nothing but `multiply_add` does arithmetic on it.
#pragma once

#include "vector.h"

#ifndef BF16

using Value = float;
constexpr int kGroup = 1;

INLINE Vec group(Vec first, Vec) { return first; }
INLINE Vec load_group(const float* first, const float*) { return load(first); }
INLINE Vec broadcast_group(const float* from) { return broadcast(*from); }
INLINE Vec multiply_add(Vec sums, Vec left, Vec right) { return sums + left * right; }

#else

using Value = std::uint16_t;
constexpr int kGroup = 2;
constexpr int kValueBits = 16;

using WordVec = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using ValueVec = Value __attribute__((vector_size(2 * kLanes)));
typedef Value UnalignedValueVec __attribute__((vector_size(2 * kLanes), aligned(2)));
typedef std::uint32_t Word __attribute__((may_alias, aligned(2)));

#if defined(__AVX512BF16__)
#include <immintrin.h>

INLINE WordVec widen(ValueVec values) {
    return (WordVec)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)values);
}
INLINE ValueVec rounded(Vec x) { return (ValueVec)_mm512_cvtneps_pbh(x); }
INLINE Vec multiply_add(Vec sums, Vec left, Vec right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)left, (__m512bh)right);
}

#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>

INLINE WordVec widen(ValueVec values) { return vmovl_u16(values); }
INLINE ValueVec rounded(Vec x) { return vreinterpret_u16_bf16(vcvt_bf16_f32(x)); }
INLINE Vec multiply_add(Vec sums, Vec left, Vec right) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(left), vreinterpretq_bf16_f32(right));
}

#else  // the same arithmetic, for a processor without bf16

INLINE WordVec widen(ValueVec values) { return __builtin_convertvector(values, WordVec); }

// To the nearest value, and from a tie to the even one.
INLINE ValueVec rounded(Vec x) {
    constexpr std::uint32_t kUnderHalf = 0x7fff, kNan = 0x7fc0;
    const WordVec bits = (WordVec)x;
    const WordVec nearest = (bits + kUnderHalf + (bits >> kValueBits & 1)) >> kValueBits;
    return __builtin_convertvector(x == x ? nearest : WordVec{} + kNan, ValueVec);
}

INLINE Vec multiply_add(Vec sums, Vec left, Vec right) {
    auto first = [](Vec groups) { return (Vec)((WordVec)groups << kValueBits); };
    auto second = [](Vec groups) { return (Vec)((WordVec)groups >> kValueBits << kValueBits); };
    return sums + first(left) * first(right) + second(left) * second(right);
}

#endif

INLINE WordVec load_bits(const Value* from) {
    return widen(*reinterpret_cast<const UnalignedValueVec*>(from));
}
INLINE Vec load(const Value* from) { return (Vec)(load_bits(from) << kValueBits); }
INLINE void store(Value* to, Vec value) {
    *reinterpret_cast<UnalignedValueVec*>(to) = rounded(value);
}

INLINE Vec group(Vec first, Vec second) {
    return (Vec)(widen(rounded(first)) | widen(rounded(second)) << kValueBits);
}
INLINE Vec load_group(const float* first, const float* second) {
    return group(load(first), load(second));
}
INLINE Vec load_group(const Value* first, const Value* second) {
    return (Vec)(load_bits(first) | load_bits(second) << kValueBits);
}

// One group in every lane: two neighbouring values, or a group that was stored as such.
INLINE Vec broadcast_group(const void* from) {
    return (Vec)(WordVec{} + *static_cast<const Word*>(from));
}

#endif

constexpr Index groups_in(Index values) { return divide_up(values, kGroup); }

// Joins consecutive rows of a matrix into rows of groups, which are the same number of elements
// apart. An odd last row is joined with zeros. `width` is rounded up to whole vectors, and `to` may
// be `from`.
template <class Element>
INLINE void group_rows(const Element* from, Index stride, Index rows, Index width, float* to) {
    for (; rows >= kGroup; rows -= kGroup, from += kGroup * stride, to += stride)
        for (Index at = 0; at < width; at += kLanes)
            store(to + at, load_group(from + at, from + stride + at));
    for (Index at = 0; rows && at < width; at += kLanes)
        store(to + at, group(load(from + at), Vec{}));
}
