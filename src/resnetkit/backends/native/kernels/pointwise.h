// BatchNorm's shift and scale, the shortcut's sum and the activation, in one pass over memory in
// each direction.
//
// With z = shift + scale * input, the output is z + addend, ReLU(z + addend), or GELU(z) + addend.
#pragma once

#include "maps.h"
#include "matmul.h"
#include "sums.h"

enum Activation : Index { kIdentity = 1, kRelu, kGelu };

struct Pointwise {
    Shape shape;
    Index activation;
    const Value* input;
    const float* affine;  // (2, channels): shift and scale
    const Value* addend;  // may be null
    Value* output;        // the backward pass reads it if it is given `addend_gradient`
    // The backward pass alone uses the rest. `addend_gradient` is for ReLU; otherwise it equals
    // `output_gradient`.
    const Value* output_gradient;
    Value *input_gradient, *addend_gradient;
    double* affine_gradient;
};

template <int kActivation>
void pointwise_forward(const Pointwise job, Range pixels) {
    const Index channels = job.shape.channels;
    for (Index pixel = pixels.begin; pixel < pixels.end; pixel++) {
        for (Index channel = 0, at = pixel * channels; channel < channels;
             channel += kLanes, at += kLanes) {
            Vec value = load(job.affine + channel) +
                        load(job.affine + channels + channel) * load(job.input + at);
            if (kActivation == kGelu) value = gelu(value);
            if (job.addend) value += load(job.addend + at);
            store(job.output + at, kActivation == kRelu ? relu(value) : value);
        }
    }
}

template <int kActivation>
void pointwise_backward(const Pointwise job, Range pixels, const ChannelSums::Part& sums) {
    const Index channels = job.shape.channels;
    for (Index pixel = pixels.begin; pixel < pixels.end; pixel++) {
        for (Index channel = 0, at = pixel * channels; channel < channels;
             channel += kLanes, at += kLanes) {
            const Vec input = load(job.input + at), scale = load(job.affine + channels + channel);
            const Vec z = load(job.affine + channel) + scale * input;
            Vec gradient = load(job.output_gradient + at);
            if (kActivation == kGelu) gradient = gelu_backward(gradient, z);
            if (kActivation == kRelu)
                gradient = relu_backward(gradient, job.addend_gradient ? load(job.output + at) : z);
            if (job.addend_gradient) store(job.addend_gradient + at, gradient);
            store(job.input_gradient + at, scale * gradient);
            sums.add(channel, gradient, gradient * input);
        }
        if (pixel % kPixelsBetweenFlushes == 0) sums.flush();
    }
}

inline void run_pointwise(const Team& team, const Pointwise& job) {
    const ChannelSums sums(team, job.affine_gradient, job.shape.channels, team.tasks());
    sums.collect([&](Index task, const ChannelSums::Part& part) {
        const Range pixels = Range{0, job.shape.pixels()}.part(task, team.tasks());
        with_constant<kGelu>(job.activation, [&](auto activation) {
            constexpr int kActivation = decltype(activation)::value;
            if (job.output_gradient)
                pointwise_backward<kActivation>(job, pixels, part);
            else
                pointwise_forward<kActivation>(job, pixels);
        });
    });
}
