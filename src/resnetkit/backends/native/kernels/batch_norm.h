// BatchNorm's arithmetic on one value for each channel: from a batch's sums to a shift and a scale,
// and back.
//
//   mean = sums[0] / count                  scale = weight / sqrt(variance + eps)
//   variance = sums[1] / count - mean^2     shift = bias - mean * scale
//
// variance.h sees to it that the sums are exact enough for that difference.
#pragma once

#include "vector.h"

struct BatchNorm {
    Index channels, count;  // count is the number of values in each channel
    double eps, momentum;
    // (2, channels). If null, BatchNorm is frozen, and the running statistics take their place.
    const double* sums;
    const float *weight, *bias;
    float *running_mean, *running_variance;  // updated in the forward pass, unless frozen
    float* affine;                           // (2, channels): shift and scale
    // The backward pass alone uses the rest.
    const float* affine_gradient;
    double* sums_gradient;
    float *weight_gradient, *bias_gradient;
};

// The backward pass if `affine_gradient` is given, and otherwise the forward pass.
inline void run_batch_norm(const BatchNorm& job) {
    // In an array (2, channels), this channel's two values are at `channel` and `row_1`.
    for (Index channel = 0, row_1 = job.channels; channel < job.channels; channel++, row_1++) {
        const double mean = job.sums ? job.sums[channel] / job.count : job.running_mean[channel];
        const double unclamped =
            job.sums ? job.sums[row_1] / job.count - mean * mean : job.running_variance[channel];
        const double variance = unclamped < 0 ? 0 : unclamped;  // rounding can take it below 0
        const double inverse_deviation = 1 / __builtin_sqrt(variance + job.eps);
        const double scale = job.weight[channel] * inverse_deviation;
        if (job.affine_gradient) {
            const double shift_gradient = job.affine_gradient[channel];
            const double weight_gradient =
                (job.affine_gradient[row_1] - mean * shift_gradient) * inverse_deviation;
            job.weight_gradient[channel] = weight_gradient;
            job.bias_gradient[channel] = shift_gradient;
            if (!job.sums) continue;
            const double variance_gradient = -0.5 * weight_gradient * scale * inverse_deviation;
            job.sums_gradient[channel] =
                (-shift_gradient * scale - 2 * mean * variance_gradient) / job.count;
            job.sums_gradient[row_1] = variance_gradient / job.count;
        } else {
            job.affine[channel] = job.bias[channel] - mean * scale;
            job.affine[row_1] = scale;
            if (!job.sums) continue;
            const double unbiased = variance * job.count / (job.count - 1);
            job.running_mean[channel] += job.momentum * (mean - job.running_mean[channel]);
            job.running_variance[channel] +=
                job.momentum * (unbiased - job.running_variance[channel]);
        }
    }
}
