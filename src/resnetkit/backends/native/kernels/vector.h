// SIMD vectors of floats, written with the vector extensions that Clang has.
// Only this file and values.h know which processor they are compiled for.
//
// Terms used in all the kernels:
//
//   vector   kLanes floats, always neighbouring channels of one pixel
//   panel    kPanel output channels, which a matrix product computes together
//   strip    up to kStripRows rows of a matrix product, whose sums stay in registers
//   block    the rows that a task prepares at a time, so that they stay in the cache
//   slice    one task's rows and panels of a convolution (slices.h)
//   tile     the square of output pixels that Winograd's method computes together
//   group    the values that one lane multiplies at once: one float, or two of 16 bits (values.h)
//   factor   one of a product's two matrices, in groups (factors.h)
//   affine   (2, channels): the shift and the scale that BatchNorm comes down to
//   job      a kernel's arguments, as one struct that ../jobs.py mirrors
#pragma once

#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

using Index = int64_t;

// LANES is the number of floats in a vector. A matrix product keeps kStripRows x PANEL_VECTORS
// vectors of sums in registers: 12 of AVX2's 16, and 24 of the 32 that AVX-512 and NEON have. Tests
// define both, to run another processor's logic on the one at hand.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define PANEL_VECTORS 4
#elif defined(__AVX2__)
#define LANES 8
#define PANEL_VECTORS 2
#else
#define LANES 4
#define PANEL_VECTORS 4
#endif
#endif

constexpr int kLanes = LANES;
constexpr int kPanelVectors = PANEL_VECTORS;
constexpr int kPanel = kLanes * kPanelVectors;
constexpr int kStripRows = 6;
constexpr int kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);  // in a cache line
static_assert(kLineFloats % kLanes == 0, "a cache line must be whole vectors");
static_assert(kPanel % kLineFloats == 0, "a panel must be whole cache lines");

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
// A typedef, because Clang ignores `aligned` on `using`.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
INLINE Vec broadcast(float value) { return value - Vec{}; }

// Asks for a cache line to be brought into the second-level cache. Any address will do: it never
// faults.
INLINE void prefetch(const void* address) {
    __builtin_prefetch(address, 0, 2);
}

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// Rounds up to an odd number of cache lines. Rows that are a power of two apart would evict each
// other from the cache.
constexpr Index padded_stride(Index floats) {
    return (divide_up(floats, kLineFloats) | 1) * kLineFloats;
}
