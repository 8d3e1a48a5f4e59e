// A convolution's weights, between PyTorch's layout and the kernels' own.
//
// Packed filters hold one panel of output channels after another, each in the order that it is
// read: (taps, inputs, kPanel) for the direct method, and (inputs, taps, kPanel) for Winograd's. A
// last panel may have its end unused. The direct method multiplies them as they are, so each
// panel is then made into a factor (see factors.h), at the start of its room.
#pragma once

#include "factors.h"

// Weights in any layout. Swapping two strides transposes them. The outputs fill whole vectors.
struct Filters {
    float* data;
    Index outputs, inputs, side;
    Index output_stride, input_stride, row_stride, column_stride;
    Index rotated;  // by 180 degrees

    Index panels() const { return divide_up(outputs, kPanel); }
    Index panel_size() const { return side * side * inputs * kPanel; }
};

struct Packing {
    Filters filters;
    float* packed;
    Index for_winograd;
};

// Calls visit(first weight, its packed place) for each vector of outputs, in the order that
// channels-last weights have in memory.
template <class Visit>
void for_each_weight_vector(const Team& team, const Packing& job, const Visit& visit) {
    const Filters filters = job.filters;
    const Index taps = filters.side * filters.side;
    const Index input_step = job.for_winograd ? taps * kPanel : kPanel;
    const Index tap_step = job.for_winograd ? kPanel : filters.inputs * kPanel;
    auto visit_part = [&](Range inputs, Range panels) {
        for (Index tap = 0; tap < taps; tap++) {
            float* const weights = filters.data + tap / filters.side * filters.row_stride +
                                   tap % filters.side * filters.column_stride;
            float* const packed = job.packed + (filters.rotated ? taps - 1 - tap : tap) * tap_step;
            const Index end = min(filters.outputs, panels.end * kPanel);
            for (Index input = inputs.begin; input < inputs.end; input++) {
                for (Index output = panels.begin * kPanel; output < end; output += kLanes) {
                    float* const place = packed + output / kPanel * filters.panel_size() +
                                         input * input_step + output % kPanel;
                    // The packed side is visited out of order.
                    __builtin_prefetch(place + 2 * input_step);
                    visit(weights + output * filters.output_stride + input * filters.input_stride,
                          place);
                }
            }
        }
    };
    parallel_for(team, team.tasks(), [&](Index task) {
        const Range inputs{0, filters.inputs}, panels{0, filters.panels()};
        const bool transposed = filters.output_stride == 1;
        const Range part = (transposed ? inputs : panels).part(task, team.tasks());
        for (Index at = part.begin; at < part.end; at++)
            visit_part(transposed ? Range{at, at + 1} : inputs,
                       transposed ? panels : Range{at, at + 1});
    });
}

// Copies the filters into the packed layout.
inline void pack(const Team& team, const Packing& job) {
    for_each_weight_vector(
        team, job, [stride = job.filters.output_stride](const float* weights, float* packed) {
            if (stride == 1) return store(packed, load(weights));
            UNROLL for (int lane = 0; lane < kLanes; lane++)
                packed[lane] = weights[lane * stride];
        });
    if (kGroup == 1 || job.for_winograd) return;
    const Index size = job.filters.panel_size();
    parallel_for(team, job.filters.panels(), [&](Index panel) {
        float* const rows = job.packed + panel * size;
        group_rows(rows, kPanel, size / kPanel, min(kPanel, job.filters.outputs - panel * kPanel),
                   rows);
    });
}

// Writes the sum of `count` consecutive sets of packed filters, added in order.
inline void unpack_sum(const Team& team, const Packing& job, Index count) {
    const Index stride = job.filters.output_stride;
    const Index size = job.filters.panels() * job.filters.panel_size();
    for_each_weight_vector(team, job, [=](float* weights, const float* packed) {
        Vec sum = load(packed);
        for (Index set = 1; set < count; set++) sum += load(packed + set * size);
        if (stride == 1) return store(weights, sum);
        UNROLL for (int lane = 0; lane < kLanes; lane++)
            weights[lane * stride] = sum[lane];
    });
}
