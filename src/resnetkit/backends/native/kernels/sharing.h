// How a convolution is cut into tasks for the threads.
#pragma once

#include "convolution.h"
#include "variance.h"

// One task's part of a convolution. A row of the matrix products is a pixel, or with Winograd a tile of pixels.
struct Share {
    Range rows, panels;
    const ChannelSums::Part& sums;
    float* filter_gradient;  // packed; the task writes its own panels, summed over its own rows
};

struct Grid {
    Index row_groups, panel_groups;
};

// Tasks with the same rows each prepare the same input, and those with the same panels each prepare the same filters,
// so few tasks mean little repeated work. But cores differ in speed, or also decode images, and with several tasks each
// the faster ones take more. This picks the grid with the least estimated time.
inline Grid choose_grid(Index threads, Index rows, Index panels) {
    constexpr double kRowCost = 0.5, kPanelCost = 10;  // of preparing one, where multiplying a row by a panel costs 1
    const double waiting = threads > 1 ? 0.2 : 0;      // for the slowest thread, as a share of one task
    Grid best{};
    double lowest = __builtin_inf();
    for (Index turns = 1; turns <= kMostTasksAThread; turns *= 2) {
        for (Index panel_groups = 1; panel_groups <= smaller(threads * turns, panels); panel_groups++) {
            const Index row_groups = smaller(rows, threads * turns / panel_groups);
            const double own_rows = divide_up(rows, row_groups), own_panels = divide_up(panels, panel_groups);
            const double task = own_rows * own_panels + kRowCost * own_rows + kPanelCost * own_panels;
            if (const double cost = (turns + waiting) * task; cost < lowest)
                best = {row_groups, panel_groups}, lowest = cost;
        }
    }
    return best;
}

// Runs compute(convolution, share) for every task, and adds up what they found.
inline void share_out(const Team& team, Convolution convolution, Index rows,
                      void (*compute)(const Convolution&, const Share&)) {
    const bool winograd = convolution.method != kDirect, unpacked = convolution.output.data && !convolution.packed;
    const Index panels = convolution.panels();
    const Grid grid = choose_grid(team.threads, rows, panels);
    const Index row_groups = grid.row_groups, panel_groups = grid.panel_groups, tasks = row_groups * panel_groups;
    const Index size = panels * convolution.panel_size(), gradient_size = convolution.partner.data ? size : 0;
    const Buffer<float> packed(unpacked ? size : 0), gradients(row_groups * gradient_size);
    if (unpacked) {
        pack(team, {convolution.filters, packed.data(), winograd});
        convolution.packed = packed.data();
    }
    const ChannelSums sums(convolution.output.sums, convolution.output_shape.channels, tasks);
    parallel_for(team, tasks, [&](Index task) {
        const Index row_group = task / panel_groups;
        const ChannelSums::Part own_sums(sums, task);
        compute(convolution,
                {Range{0, rows}.part(row_group, row_groups), Range{0, panels}.part(task % panel_groups, panel_groups),
                 own_sums, gradients.data() + row_group * gradient_size});
    });
    sums.finish();
    const Output& output = convolution.output;
    if (output.sums && !output.gate) refine_sums(team, output.data, convolution.output_shape, output.sums);
    if (gradient_size) unpack_sum(team, {convolution.filter_gradient, gradients.data(), winograd}, row_groups);
}
