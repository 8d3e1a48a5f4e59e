// ReLU and GELU. Both pass a NaN on, so that a diverged run shows in its loss.
#pragma once

#include "vector.h"

INLINE Vec at_least(Vec x, Vec floor) { return floor > x ? floor : x; }
INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }

// The gradient of ReLU's input, given its input or its output.
INLINE Vec relu_backward(Vec gradient, Vec x) {
    return x <= 0 ? Vec{} : gradient;
}

// exp(x) for x <= 0, as 2^n exp(r) with n = round(x / ln 2) and r = x - n ln 2, and Taylor's series
// for exp(r).
INLINE Vec exp_of_negative(Vec x) {
    constexpr float kLn2 = 0.69314718f;
    // Below this the result counts as 0, which keeps clear of slow denormal numbers.
    constexpr float kLowest = -50;
    constexpr int kExponentBias = 127, kMantissaBits = 23;
    const IntVec in_range = x > kLowest;
    x = in_range ? x : Vec{};
    const IntVec n = __builtin_convertvector(x * (1 / kLn2) - 0.5f, IntVec);
    const Vec r = x - __builtin_convertvector(n, Vec) * kLn2;
    const Vec series =
        1 + r * (1 + r * (1.f / 2 +
                          r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return in_range ? series * reinterpret_cast<Vec>((n + kExponentBias) << kMantissaBits) : Vec{};
}

// The standard normal distribution at x. The tail is Abramowitz and Stegun's formula 26.2.17, good
// to 7.5e-8.
struct Normal {
    Vec density, cumulative;

    INLINE explicit Normal(Vec x) {
        constexpr float kPeak = 0.39894228f;  // 1 / sqrt(2 pi)
        density = kPeak * exp_of_negative(-0.5f * x * x);
        const Vec t = 1 / (1 + 0.2316419f * at_least(x, -x));
        const Vec tail =
            density * t *
            (0.319381530f +
             t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
        cumulative = x < 0 ? tail : 1 - tail;
    }
};

INLINE Vec gelu(Vec x) { return x * Normal(x).cumulative; }

INLINE Vec gelu_backward(Vec gradient, Vec x) {
    const Normal normal(x);
    return gradient * (normal.cumulative + x * normal.density);
}
