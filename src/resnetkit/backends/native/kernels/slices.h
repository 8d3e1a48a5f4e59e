// How a convolution is cut into slices, one for each task that the threads take.
#pragma once

#include "convolution.h"
#include "variance.h"

// One task's part of a convolution. A row of the matrix products is a pixel, or with Winograd a
// tile of pixels.
struct Slice {
    const Team& team;
    Range rows, panels;
    const ChannelSums::Part& sums;
    float* filter_gradient;  // packed; the task writes its own panels, summed over its own rows
};

struct Grid {
    Index row_groups, panel_groups;
};

// Tasks with the same rows each prepare the same input, and those with the same panels each prepare
// the same filters, so few tasks mean little repeated work. But cores differ in speed, or also
// decode images, and with several tasks each the faster ones take more. This picks the grid with
// the least estimated time.
inline Grid choose_grid(Index threads, Index rows, Index panels) {
    // The costs of preparing a row and a panel, where multiplying the two costs 1.
    constexpr double kRowCost = 0.5, kPanelCost = 10;
    // The wait for the slowest thread, as a fraction of one task.
    const double imbalance = threads > 1 ? 0.2 : 0;
    Grid best{};
    double lowest_cost = __builtin_inf();
    for (Index tasks_per_thread = 1; tasks_per_thread <= kMaxTasksPerThread;
         tasks_per_thread *= 2) {
        for (Index panel_groups = 1; panel_groups <= min(threads * tasks_per_thread, panels);
             panel_groups++) {
            const Index row_groups = min(rows, threads * tasks_per_thread / panel_groups);
            const double slice_rows = divide_up(rows, row_groups);
            const double slice_panels = divide_up(panels, panel_groups);
            const double task =
                slice_rows * slice_panels + kRowCost * slice_rows + kPanelCost * slice_panels;
            if (const double cost = (tasks_per_thread + imbalance) * task; cost < lowest_cost)
                best = {row_groups, panel_groups}, lowest_cost = cost;
        }
    }
    return best;
}

// Runs compute(convolution, slice) for every slice, and adds up their sums and filter gradients.
inline void run_in_slices(const Team& team, Convolution convolution, Index rows,
                          void (*compute)(const Convolution&, const Slice&)) {
    const bool winograd = convolution.method != kDirect;
    const bool needs_packing = convolution.output.data && !convolution.packed;
    const Index panels = convolution.panels();
    const Grid grid = choose_grid(team.threads, rows, panels);
    const Index row_groups = grid.row_groups, panel_groups = grid.panel_groups;
    const Index tasks = row_groups * panel_groups;
    const Index size = panels * convolution.panel_size();
    const Index gradient_size = convolution.cotangent.data ? size : 0;
    const Buffer<float> packed(team, needs_packing ? size : 0);
    const Buffer<float> gradients(team, row_groups * gradient_size);
    if (needs_packing) {
        pack(team, {convolution.filters, packed.data(), winograd});
        convolution.packed = packed.data();
    }
    const Output& output = convolution.output;
    const ChannelSums sums(team, output.sums, convolution.output_shape.channels, tasks);
    sums.collect([&](Index task, const ChannelSums::Part& slice_sums) {
        const Index row_group = task / panel_groups;
        compute(convolution, {team, Range{0, rows}.part(row_group, row_groups),
                              Range{0, panels}.part(task % panel_groups, panel_groups), slice_sums,
                              gradients.data() + row_group * gradient_size});
    });
    if (output.sums && !output.gate)
        refine_sums(team, output.data, convolution.output_shape, output.sums);
    if (gradient_size)
        unpack_sum(team, {convolution.filter_gradient, gradients.data(), winograd}, row_groups);
}
