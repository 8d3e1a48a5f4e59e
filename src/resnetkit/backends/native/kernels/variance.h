// Keeping a channel's variance exact when its mean is far larger than its deviation.
//
// BatchNorm takes the variance as sum(v^2) / count - mean^2. The kernels add v^2 in single
// precision, so the relative error of that difference grows with (mean / deviation)^2. Channels in
// which that ratio is large are therefore summed once more, as distances from their mean m, which
// are small:
//
//   sum(v) = count m + sum(v - m)          sum(v^2) = count m^2 + 2 m sum(v - m) + sum((v - m)^2)
//
// These are put together in double precision, which leaves enough digits for the difference.
#pragma once

#include "maps.h"
#include "sums.h"

// Up to a mean of this many deviations, the first sums lose no more than PyTorch's BatchNorm does.
constexpr double kMaxMeanInDeviations = 8;

inline bool variance_cancels(double sum, double sum_of_squares, Index count) {
    const double mean = sum / count, variance = sum_of_squares / count - mean * mean;
    return mean * mean > kMaxMeanInDeviations * kMaxMeanInDeviations * variance;
}

// Corrects `sums`, which are (2, channels): those of `maps` and of their squares. Usually it has
// nothing to do.
inline void refine_sums(const Team& team, const Value* maps, const Shape& shape, double* sums) {
    const Index channels = shape.channels, count = shape.pixels();
    // The first channel of each vector that is summed again.
    const Buffer<Index> starts(team, channels / kLanes);
    const Buffer<float> means(team, channels);
    const Buffer<double> centred(team, 2 * channels);
    if (team.out_of_memory()) return;
    Index vectors = 0;
    for (Index start = 0; start < channels; start += kLanes) {
        bool cancels = false;
        for (Index channel = start; channel < start + kLanes; channel++)
            cancels |= variance_cancels(sums[channel], sums[channels + channel], count);
        if (cancels) starts.data()[vectors++] = start;
    }
    if (!vectors) return;

    for (Index channel = 0; channel < channels; channel++)
        means.data()[channel] = sums[channel] / count;
    const ChannelSums centred_sums(team, centred.data(), channels, team.tasks());
    centred_sums.collect([&](Index task, const ChannelSums::Part& part) {
        const Range pixels = Range{0, count}.part(task, team.tasks());
        for (Index pixel = pixels.begin; pixel < pixels.end; pixel++) {
            for (Index vector = 0; vector < vectors; vector++) {
                const Index start = starts.data()[vector];
                const Vec distance =
                    load(maps + pixel * channels + start) - load(means.data() + start);
                part.add(start, distance, distance * distance);
            }
            if (pixel % kPixelsBetweenFlushes == 0) part.flush();
        }
    });
    if (team.out_of_memory()) return;

    for (Index vector = 0; vector < vectors; vector++) {
        const Index start = starts.data()[vector];
        for (Index channel = start; channel < start + kLanes; channel++) {
            const double mean = means.data()[channel];
            const double distances = centred.data()[channel];
            const double squares = centred.data()[channels + channel];
            sums[channel] = count * mean + distances;
            sums[channels + channel] = count * mean * mean + 2 * mean * distances + squares;
        }
    }
}
