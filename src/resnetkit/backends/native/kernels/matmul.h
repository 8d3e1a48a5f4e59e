// Matrix products, in which the convolutions spend most of their time.
//
// The right-hand matrix is always one panel: rows of groups (see factors.h) that are kPanel floats
// apart. The left-hand one is taken a strip of up to kStripRows rows at a time, and the strip's
// sums stay in registers over the whole depth.
#pragma once

#include "factors.h"
#include "prefetch.h"

template <int kValue>
struct Constant {
    static constexpr int value = kValue;
};

// Calls work(Constant<count>), for a count from 1 to kMax that is known only at run time.
template <int kMax, class Work>
INLINE void with_constant(Index count, const Work& work) {
    if constexpr (kMax > 1) {
        if (count < kMax) return with_constant<kMax - 1>(count, work);
    }
    work(Constant<kMax>{});
}

// The height of the next strip. The last two share their rows evenly, because a thin strip has too
// few independent sums to keep the processor busy.
INLINE Index strip_height(Index rows_left) {
    if (rows_left >= 2 * kStripRows) return kStripRows;
    return rows_left > kStripRows ? (rows_left + 1) / 2 : rows_left;
}

// A number of rows, in whole strips and not much above `limit`, that cuts `rows` into blocks of
// nearly one size.
constexpr Index even_block_size(Index rows, Index limit) {
    return min(rows, round_up(divide_up(rows, divide_up(rows, limit)), kStripRows));
}

// The micro-kernel: kRows rows of the left matrix times kVectors vectors of a panel.
//
// Group k of a row of the left matrix is at left[row * row_step + k * depth_step]. `depth` counts
// single values. Then finish(vector, sums) receives one column of vectors of the product at a time.
template <int kRows, int kVectors, class Element, class Finish>
INLINE void multiply_strip(const Element* left, Index row_step, Index depth_step,
                           const float* panel, Index depth, const Finish& finish) {
    Sums sums[kVectors][kRows];
    UNROLL for (int vector = 0; vector < kVectors; vector++) {
        UNROLL for (int row = 0; row < kRows; row++)
            sums[vector][row] = Sums{};
    }
    const float* const end = panel + groups_in(depth) * kPanel;
    _Pragma("unroll 4") do {
        Vec right[kVectors];
        UNROLL for (int vector = 0; vector < kVectors; vector++)
            right[vector] = load(panel + vector * kLanes);
        UNROLL for (int row = 0; row < kRows; row++) {
            const Vec factor = broadcast_group(left + row * row_step);
            UNROLL for (int vector = 0; vector < kVectors; vector++)
                sums[vector][row] = multiply_add(sums[vector][row], factor, right[vector]);
        }
        left += depth_step;
        panel += kPanel;
    } while (panel != end);
    UNROLL for (int vector = 0; vector < kVectors; vector++) {
        Vec values[kRows];
        UNROLL for (int row = 0; row < kRows; row++) {
            values[row] = __builtin_convertvector(sums[vector][row], Vec);
            if constexpr (kScaled)  // both factors have now come to their units
                values[row] = values[row] * broadcast_group(left + row * row_step) *
                              load(panel + vector * kLanes);
        }
        finish(vector, values);
    }
}

constexpr int kTallRows = 8;  // in a strip of a panel that is at most half full
static_assert(kTallRows * (kPanelVectors / 2) <= kStripRows * kPanelVectors,
              "a tall strip must need no more registers than a full one");

// Calls work(first row, Constant<rows>, Constant<vectors>) for each strip.
template <class Work>
INLINE void for_each_strip(Index rows, Index vectors, const Work& work) {
    with_constant<kPanelVectors>(vectors, [&](auto width) INLINE_LAMBDA {
        Index row = 0;
        // A narrow panel leaves registers for more rows.
        if constexpr (2 * decltype(width)::value <= kPanelVectors) {
            for (; row + kTallRows <= rows; row += kTallRows)
                work(row, Constant<kTallRows>{}, width);
        }
        for (Index count; row < rows; row += count) {
            count = strip_height(rows - row);
            with_constant<kStripRows>(count,
                                      [&](auto height) INLINE_LAMBDA { work(row, height, width); });
        }
    });
}

// product (rows, kPanel) = left (rows, depth) x panel. Only the first `vectors` of each row are
// computed.
NO_INLINE inline void multiply(LeftFactor left, Index rows, Index depth, const float* panel,
                               Index vectors, float* product, Prefetcher& prefetcher) {
    for_each_strip(rows, vectors, [&](Index first, auto height, auto width) INLINE_LAMBDA {
        constexpr int kRows = decltype(height)::value, kVectors = decltype(width)::value;
        auto finish = [=](int vector, const Vec* sums) INLINE_LAMBDA {
            UNROLL for (int row = 0; row < kRows; row++)
                store(product + (first + row) * kPanel + vector * kLanes, sums[row]);
        };
        prefetcher.step();
        multiply_strip<kRows, kVectors>(left.from_row(first).data, left.stride, kValuesPerFloat,
                                        panel, depth, finish);
    });
}

// product (rows, kPanel) = transpose(left (depth, rows)) x panel, and with `accumulate` it is
// added to what was there. Both factors come from GroupedRows.
NO_INLINE inline void multiply_transposed(const float* left, Index stride, Index rows, Index depth,
                                          const float* panel, Index vectors, float* product,
                                          bool accumulate, Prefetcher& prefetcher) {
    for_each_strip(rows, vectors, [&](Index first, auto height, auto width) INLINE_LAMBDA {
        constexpr int kRows = decltype(height)::value, kVectors = decltype(width)::value;
        float* const strip = product + first * kPanel;
        const float* const later_strip = strip + 2 * kStripRows * kPanel;
        UNROLL for (int at = 0; at < kRows * kPanel; at += kLineFloats)
            __builtin_prefetch(later_strip + at);
        auto finish = [=](int vector, const Vec* sums) INLINE_LAMBDA {
            UNROLL for (int row = 0; row < kRows; row++) {
                float* const to = strip + row * kPanel + vector * kLanes;
                store(to, accumulate ? load(to) + sums[row] : sums[row]);
            }
        };
        prefetcher.step();
        multiply_strip<kRows, kVectors>(left + first, 1, stride, panel, depth, finish);
    });
}
