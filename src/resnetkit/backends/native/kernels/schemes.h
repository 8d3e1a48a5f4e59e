// The matrices of Winograd's minimal filtering (Lavin and Gray 2015, arXiv 1509.09308), computed by
// the compiler.
//
// In one dimension, F(m, r) gives m outputs of an r-tap filter g from n = m + r - 1 inputs d with n
// multiplications:
//
//   y = transpose(output) x ((filter x g) * (input x d))
//
// Lavin and Gray call these matrices A, G and transpose(B), and * is element by element.
//
// It is the transpose of multiplying two polynomials by evaluating them at n points and
// interpolating. With finite points p_0 ... p_(n-2), and M_i(x) the product of (x - p_j) over all j
// but i:
//
//   input[i][k]  = the coefficient of x^k in M_i
//   filter[i][k] = p_i^k / M_i(p_i)
//   output[i][k] = p_i^k
//
// The last point is infinity, which picks the highest coefficient. In two dimensions each matrix is
// applied to the rows and then to the columns, so F(4, 3) takes 36 multiplications for what the
// direct method does in 144.
#pragma once

#include "vector.h"

// Rows (1, 2), and with two `pairs` rows (3, 4), belong to points p and -p, and differ only in the
// signs of some terms. Such rows are stored as their common part and their opposite part, which a
// sum and a difference then combine.
template <int kRowCount, int kColumnCount>
struct Matrix {
    static constexpr int kRows = kRowCount, kColumns = kColumnCount;
    float at[kRows][kColumns] = {};
    int pairs = 0;
    bool is_transposed = false;  // if so, the pairs are of columns

    constexpr void split_pairs(int count) {
        pairs = count;
        for (int row = 1; row < 2 * pairs; row += 2) {
            for (int column = 0; column < kColumns; column++) {
                const float first = at[row][column], second = at[row + 1][column];
                at[row][column] = (first + second) / 2;
                at[row + 1][column] = (first - second) / 2;
            }
        }
    }

    constexpr Matrix<kColumns, kRows> transposed() const {
        Matrix<kColumns, kRows> result{{}, pairs, !is_transposed};
        for (int row = 0; row < kRows; row++)
            for (int column = 0; column < kColumns; column++)
                result.at[column][row] = at[row][column];
        return result;
    }
};

// One dimension of a tile. Products that multiply by the same transformed weight share its slot.
template <int kInputCount, int kOutputCount, int kTapCount, int kProductCount, int kSlotCount>
struct Scheme {
    static constexpr int kInputs = kInputCount, kOutputs = kOutputCount, kTaps = kTapCount;
    static constexpr int kProducts = kProductCount, kSlots = kSlotCount;
    int step = 0;  // between the first inputs of neighbouring tiles
    Matrix<kProducts, kInputs> input;
    Matrix<kSlots, kTaps> filter;
    Matrix<kProducts, kOutputs> output;

    static constexpr int slot(int product) { return product < kSlots ? product : kSlots - 1; }
};

// The finite points for 5, 6 and 7 products. Those near 1 in size lose the least to rounding (arXiv
// 1803.10986).
constexpr int kMinProducts = 5;
constexpr double kPoints[][6] = {
    {0, 1, -1, 2}, {0, 0.625, -0.625, 1.5, -1.5}, {0, 1, -1, 0.5, -0.5, 2}};

// F(kOutputs, kTaps), for a stride of 1.
template <int kOutputs, int kTaps>
constexpr auto minimal_filtering() {
    constexpr int kCount = kOutputs + kTaps - 1, kInfinity = kCount - 1;
    static_assert(kCount >= kMinProducts && kCount <= 7, "kPoints has no points for this size");
    const double* const points = kPoints[kCount - kMinProducts];
    Scheme<kCount, kOutputs, kTaps, kCount, kCount> scheme;
    scheme.step = kOutputs;
    for (int i = 0; i < kCount; i++) {
        double polynomial[kCount] = {1}, value_at_point = 1;
        for (int j = 0; j < kInfinity; j++) {
            if (j == i) continue;
            for (int k = kCount - 1; k >= 0; k--)
                polynomial[k] = (k ? polynomial[k - 1] : 0) - points[j] * polynomial[k];
            if (i != kInfinity) value_at_point *= points[i] - points[j];
        }
        double power = 1;
        for (int k = 0; k < kCount; k++) {
            scheme.input.at[i][k] = polynomial[k];
            if (i == kInfinity) continue;
            if (k < kTaps) scheme.filter.at[i][k] = power / value_at_point;
            if (k < kOutputs) scheme.output.at[i][k] = power;
            power *= points[i];
        }
    }
    scheme.filter.at[kInfinity][kTaps - 1] = scheme.output.at[kInfinity][kOutputs - 1] = 1;
    const int pairs = (kInfinity - 1) / 2;
    scheme.output.split_pairs(pairs);
    if (kInfinity % 2) {  // otherwise one point has no opposite, and M_i(x) and M_j(-x) differ
        scheme.input.split_pairs(pairs);
        scheme.filter.split_pairs(pairs);
    }
    return scheme;
}

// Three taps at a stride of 2. The outer taps form a 2-tap filter, F(4, 2), and the middle one is a
// plain product, so a tile takes 9 x 9 multiplications in place of 144.
//
//   forward      y[i] = g0 d[2i] + g2 d[2i + 2]  +  g1 d[2i + 1]       4 outputs from 9 inputs
//   transposed   y[2i + 1] = g0 d[i] + g2 d[i + 1],  y[2i] = g1 d[i]   8 outputs from 5 inputs
//
// The second is the backward pass of the first with a padding of 1.
template <bool kTransposed>
constexpr auto strided_filtering() {
    constexpr auto outer = minimal_filtering<4, 2>();
    constexpr int kSide = outer.kOutputs, kOuter = outer.kProducts;
    constexpr int kInputs = kTransposed ? kSide + 1 : 2 * kSide + 1;
    constexpr int kOutputs = kTransposed ? 2 * kSide : kSide;
    Scheme<kInputs, kOutputs, 3, kOuter + kSide, kOuter + 1> scheme;
    scheme.step = kInputs - 1;
    for (int product = 0; product < kOuter; product++) {
        for (int k = 0; k < outer.kInputs; k++)
            scheme.input.at[product][kTransposed ? k : 2 * k] = outer.input.at[product][k];
        for (int k = 0; k < outer.kTaps; k++)
            scheme.filter.at[product][2 * k] = outer.filter.at[product][k];
        for (int i = 0; i < kSide; i++)
            scheme.output.at[product][kTransposed ? 2 * i + 1 : i] = outer.output.at[product][i];
    }
    scheme.output.pairs = outer.output.pairs;
    scheme.filter.at[kOuter][1] = 1;
    for (int i = 0; i < kSide; i++) {
        scheme.input.at[kOuter + i][kTransposed ? i : 2 * i + 1] = 1;
        scheme.output.at[kOuter + i][kTransposed ? 2 * i : i] = 1;
    }
    return scheme;
}

template <int kPairs>
INLINE void sum_and_difference(Vec* values) {
    UNROLL for (int at = 1; at < 2 * kPairs; at += 2) {
        const Vec first = values[at], second = values[at + 1];
        values[at] = first + second;
        values[at + 1] = first - second;
    }
}

// result = kMatrix x values. Once the loops are unrolled, the zeros and ones cost nothing.
template <const auto& kMatrix>
INLINE void apply(Vec* values, Vec* result) {
    if (kMatrix.is_transposed) sum_and_difference<kMatrix.pairs>(values);
    UNROLL for (int row = 0; row < kMatrix.kRows; row++) {
        // Starting from a coefficient of 1 saves a multiplication.
        int start = 0;
        UNROLL for (int column = 0; column < kMatrix.kColumns; column++)
            if (kMatrix.at[row][column] == 1 || kMatrix.at[row][start] == 0) start = column;
        Vec sum = kMatrix.at[row][start] * values[start];
        UNROLL for (int column = 0; column < kMatrix.kColumns; column++)
            if (column != start && kMatrix.at[row][column] != 0)
                sum += kMatrix.at[row][column] * values[column];
        result[row] = sum;
    }
    if (!kMatrix.is_transposed) sum_and_difference<kMatrix.pairs>(result);
}
