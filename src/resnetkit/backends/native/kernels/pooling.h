// Max pooling with a stride of 2: the stem's 3x3 window with a padding of 1, and the 2x2 window
// without padding.
#pragma once

#include "maps.h"
#include "sums.h"
#include "variance.h"

constexpr Index kPoolStride = 2;

struct Pooling {
    Shape input_shape, output_shape;
    Index side;
    // Forward. In a channel whose `scale` is negative the minimum is taken, which is the maximum
    // once it is scaled.
    const Value* input;
    const float* scale;  // may be null
    Value* output;
    // For each output, the position in its window that it came from. May be null in the forward
    // pass.
    Value* argmax;
    double* sums;  // of the output and of its square; may be null
    // Backward.
    Source output_gradient;
    Value* input_gradient;
};

// Positions outside the image are moved to its edge, where they tie with a position of the same
// window.
template <int kSide>
void pool_forward(const Pooling job, Range rows, const ChannelSums::Part& sums) {
    constexpr int kPadding = (kSide - 1) / 2;
    const Shape in = job.input_shape, out = job.output_shape;
    for (Index index = rows.begin; index < rows.end; index++) {
        const Index image = index / out.height, row = index % out.height;
        const Index top = row * kPoolStride - kPadding;
        for (Index column = 0; column < out.width; column++) {
            const Index left = column * kPoolStride - kPadding, at = out.offset(image, row, column);
            const Value* window[kSide * kSide];
            float positions[kSide * kSide];
            UNROLL for (int tap = 0; tap < kSide * kSide; tap++) {
                const Index y = min(max(top + tap / kSide, 0), in.height - 1);
                const Index x = min(max(left + tap % kSide, 0), in.width - 1);
                window[tap] = job.input + in.offset(image, y, x);
                positions[tap] = (y - top) * kSide + x - left;
            }
            for (Index channel = 0; channel < in.channels; channel += kLanes) {
                const Vec one = broadcast(1);
                const Vec sign = job.scale ? (load(job.scale + channel) < 0 ? -one : one) : one;
                Vec best = sign * load(window[0] + channel),
                    best_position = broadcast(positions[0]);
                UNROLL for (int tap = 1; tap < kSide * kSide; tap++) {
                    const Vec value = sign * load(window[tap] + channel);
                    // As in PyTorch, the first maximum wins, or a NaN.
                    const IntVec wins = (value > best) | (value != value);
                    best = wins ? value : best;
                    best_position = wins ? broadcast(positions[tap]) : best_position;
                }
                store(job.output + at + channel, sign * best);
                if (job.argmax) store(job.argmax + at + channel, best_position);
                if (job.sums) sums.add(channel, sign * best, best * best);
            }
        }
        sums.flush();
    }
}

// Each input pixel collects from the windows that cover it, so no two threads write to the same
// place.
template <int kSide, class Reader>
void pool_backward(const Team& team, const Pooling job, Range rows, Reader reader) {
    constexpr int kPadding = (kSide - 1) / 2;
    const Shape in = job.input_shape, out = job.output_shape;
    auto covering = [](Index position, Index size) {
        return Range{max(0, position + kPadding - kSide + kPoolStride) / kPoolStride,
                     min(size, (position + kPadding) / kPoolStride + 1)};
    };
    const Buffer<float> collected(team, in.channels);
    if (team.out_of_memory()) return;
    float* const totals = collected.data();
    for (Index index = rows.begin; index < rows.end; index++) {
        const Index image = index / in.height, row = index % in.height;
        const Range ys = covering(row, out.height);
        for (Index column = 0; column < in.width; column++) {
            const Range xs = covering(column, out.width);
            for (Index channel = 0; channel < in.channels; channel += kLanes)
                store(totals + channel, Vec{});
            for (Index y = ys.begin; y < ys.end; y++) {
                for (Index x = xs.begin; x < xs.end; x++) {
                    const Index at = out.offset(image, y, x);
                    const float position = (row + kPadding - y * kPoolStride) * kSide + column +
                                           kPadding - x * kPoolStride;
                    for (Index channel = 0; channel < in.channels; channel += kLanes) {
                        const Vec gradient = reader(channel)(at);
                        add_to(totals + channel,
                               load(job.argmax + at + channel) == position ? gradient : Vec{});
                    }
                }
            }
            Value* const to = job.input_gradient + in.offset(image, row, column);
            for (Index channel = 0; channel < in.channels; channel += kLanes)
                store(to + channel, load(totals + channel));
        }
    }
}

// 2x2 windows do not overlap, so each input pixel has one at most.
template <class Reader>
void pool_backward_disjoint(const Pooling job, Range rows, Reader reader) {
    const Shape in = job.input_shape, out = job.output_shape;
    for (Index index = rows.begin; index < rows.end; index++) {
        const Index image = index / in.height, row = index % in.height, y = row / kPoolStride;
        const Index windows = y < out.height ? out.width : 0, first = out.offset(image, y, 0);
        const float position = row % kPoolStride * kPoolStride;
        Value* to = job.input_gradient + in.offset(image, row, 0);
        for (Index x = 0, at = first; x < windows;
             x++, at += in.channels, to += kPoolStride * in.channels) {
            for (Index channel = 0; channel < in.channels; channel += kLanes) {
                const Vec gradient = reader(channel)(at);
                const Vec best_position = load(job.argmax + at + channel);
                store(to + channel, best_position == position ? gradient : Vec{});
                store(to + in.channels + channel, best_position == position + 1 ? gradient : Vec{});
            }
        }
        memset(to, 0, (in.width - windows * kPoolStride) * in.channels * sizeof(Value));
    }
}

template <int kSide>
void run_pooling(const Team& team, const Pooling& job) {
    static_assert(kSide == 2 || kSide == 3, "the padding is worked out for these windows");
    const Shape& written = job.input_gradient ? job.input_shape : job.output_shape;
    const ChannelSums sums(team, job.sums, written.channels, team.tasks());
    sums.collect([&](Index task, const ChannelSums::Part& part) {
        const Range rows = Range{0, written.images * written.height}.part(task, team.tasks());
        if (job.input_gradient)
            with_reader(job.output_gradient, written.channels, [&](auto reader) {
                if constexpr (kSide == kPoolStride)
                    pool_backward_disjoint(job, rows, reader);
                else
                    pool_backward<kSide>(team, job, rows, reader);
            });
        else
            pool_forward<kSide>(job, rows, part);
    });
    if (job.sums) refine_sums(team, job.output, job.output_shape, job.sums);
}
