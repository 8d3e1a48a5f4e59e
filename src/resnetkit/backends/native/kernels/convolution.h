// What a convolution is asked to do, and how its results are written.
//
// One operation serves both passes. It computes either or both of
//
//   output          = convolve(input, filters)
//   filter_gradient = d/d(filters) of  sum(cotangent * convolve(input, filters))
//
// So `cotangent` is the vector of a vector-Jacobian product, and has the output's shape.
//
// In the backward pass of y = convolve(x, w), `input` is y's gradient and `filters` is w transposed
// and rotated by 180 degrees, so `output` is x's gradient. With x as `cotangent`, the sum is the
// same function of w as sum(y * y's gradient), so `filter_gradient` is w's gradient. The two
// results thus share the work of reading and transforming `input`.
#pragma once

#include "filters.h"
#include "maps.h"
#include "sums.h"

// What happens to each value v of a convolution on its way to memory. Whatever is null or 0 is left
// out.
//
//   with a gate      data = scale * g                 sums = (sum of g, sum of g * gate)
//   else with sums   data = v                         sums = (sum of v, sum of v^2)
//   else             data = ReLU(v + bias + addend)
//
// The first is the backward pass of ReLU(shift + scale * gate), with shift and scale in
// `gate_affine`: g is v where that is positive and 0 elsewhere, and the sums are the gradient of
// `gate_affine`.
struct Output {
    Value* data;
    const float* bias;
    const Value* addend;
    Index relu;
    const Value* gate;
    const float* gate_affine;
    double* sums;
};

enum Method : Index { kDirect, kWinograd3, kWinograd4, kWinograd5, kStrided, kStridedTransposed };

struct Convolution {
    Method method;
    // The output's channels must fill whole vectors, and with Winograd so must the input's.
    Shape input_shape, output_shape;
    // The input is also zero past the padding, should the output reach further down or right.
    Index side, stride, padding;
    Source input;
    Filters filters;
    const float* packed;  // the same filters, or null if they have not been packed yet
    Output output;        // its data is null if only the filters' gradient is wanted
    Source cotangent;     // its data is null if the filters' gradient is not wanted
    Filters filter_gradient;

    Index panels() const { return divide_up(output_shape.channels, kPanel); }
    Index panel_size() const { return side * side * input_shape.channels * kPanel; }
    Range channels_of(Index panel) const {
        return Range{panel * kPanel, (panel + 1) * kPanel}.within(output_shape.channels);
    }
    Index vectors_in(Index panel) const { return channels_of(panel).size() / kLanes; }

    // The number of strips in one panel's products with a matrix (rows, depth).
    Index strips(Index rows, Index depth) const {
        return (output.data ? divide_up(rows, kStripRows) : 0) +
               (cotangent.data ? divide_up(depth, kStripRows) : 0);
    }
};

// Calls work(write), where write(a pixel's offset, value) stores that pixel's vector of channels
// from `channel` on, as Output describes. `work` is compiled once for each kind of output.
template <class Work>
INLINE void with_writer(const Output& output, Index channels, Index channel,
                        const ChannelSums::Part& sums, const Work& work) {
    Vec first{}, second{};  // the two sums
    Value* const to = output.data + channel;
    if (output.gate) {
        const Value* const gates = output.gate + channel;
        const Vec shift = load(output.gate_affine + channel);
        const Vec scale = load(output.gate_affine + channels + channel);
        work([&](Index pixel, Vec value) INLINE_LAMBDA {
            const Vec gate = load(gates + pixel);
            const Vec gradient = relu_backward(value, shift + scale * gate);
            store(to + pixel, scale * gradient);
            first += gradient;
            second += gradient * gate;
        });
    } else if (output.sums) {
        work([&](Index pixel, Vec value) INLINE_LAMBDA {
            store(to + pixel, value);
            first += value;
            second += value * value;
        });
    } else {
        const Value* const addend = output.addend ? output.addend + channel : nullptr;
        const Vec bias = output.bias ? load(output.bias + channel) : Vec{};
        const Vec floor = broadcast(output.relu ? 0 : -__builtin_inff());
        return work([&](Index pixel, Vec value) INLINE_LAMBDA {
            store(to + pixel,
                  at_least(addend ? value + bias + load(addend + pixel) : value + bias, floor));
        });
    }
    sums.add(channel, first, second);
}
