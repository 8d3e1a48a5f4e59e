// BatchNorm's arithmetic on one value for each channel: from a batch's sums to a shift and a scale, and back.
//
//   mean = sums[0] / count                  scale = weight / sqrt(variance + eps)
//   variance = sums[1] / count - mean^2     shift = bias - mean * scale
//
// variance.h sees to it that the sums are exact enough for that difference.
#pragma once

#include "vector.h"

struct BatchNorm {
    Index channels, count;
    double eps, momentum;
    const double* sums;  // (2, channels). If null, BatchNorm is frozen, and the running statistics take their place.
    const float *weight, *bias;
    float *running_mean, *running_variance;  // updated in the forward pass, unless frozen
    float* affine;                           // (2, channels): shift and scale
    // The backward pass alone uses the rest.
    const float* affine_gradient;
    double* sums_gradient;
    float *weight_gradient, *bias_gradient;
};

inline void run_batch_norm(const BatchNorm& job) {
    for (Index first = 0, second = job.channels; first < job.channels; first++, second++) {
        const double mean = job.sums ? job.sums[first] / job.count : job.running_mean[first];
        const double unclamped = job.sums ? job.sums[second] / job.count - mean * mean : job.running_variance[first];
        const double variance = unclamped < 0 ? 0 : unclamped;  // rounding can take it below 0
        const double inverse_deviation = 1 / __builtin_sqrt(variance + job.eps);
        const double scale = job.weight[first] * inverse_deviation;
        if (job.affine_gradient) {
            const double shift_gradient = job.affine_gradient[first];
            const double weight_gradient = (job.affine_gradient[second] - mean * shift_gradient) * inverse_deviation;
            job.weight_gradient[first] = weight_gradient;
            job.bias_gradient[first] = shift_gradient;
            if (!job.sums) continue;
            const double variance_gradient = -0.5 * weight_gradient * scale * inverse_deviation;
            job.sums_gradient[first] = (-shift_gradient * scale - 2 * mean * variance_gradient) / job.count;
            job.sums_gradient[second] = variance_gradient / job.count;
        } else {
            job.affine[first] = job.bias[first] - mean * scale;
            job.affine[second] = scale;
            if (!job.sums) continue;
            const double unbiased = variance * job.count / (job.count - 1);
            job.running_mean[first] += job.momentum * (mean - job.running_mean[first]);
            job.running_variance[first] += job.momentum * (unbiased - job.running_variance[first]);
        }
    }
}
