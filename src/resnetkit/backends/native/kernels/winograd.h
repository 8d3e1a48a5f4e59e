// Convolution by Winograd's method. schemes.h has the maths of one tile.
//
// The output is cut into square tiles, and a thread takes its tiles a block at a time. Summed over
// the input channels, each of a tile's products becomes a row of a matrix product:
//
//   inputs      V[product] (tiles, input channels)    the transformed input
//   weights     U[slot]    (input channels, kPanel)   the transformed filters of one panel
//   results     M[product] = V[product] x U[slot]     which the output transform turns into pixels
//   cotangents  P[product] (tiles, kPanel)            after the transposed output transform
//   gradients   dU[slot]  += transpose(V[product]) x P[product]
//
// The transposed filter transform turns dU into the filters' gradient.
#pragma once

#include "matmul.h"
#include "slices.h"
#include "transforms.h"

template <const auto& kScheme>
class Winograd {
  public:
    static void run(const Team& team, const Convolution& convolution) {
        run_in_slices(
            team, convolution, tiles_in(convolution.output_shape),
            [](const Convolution& job, const Slice& slice) { Winograd(job, slice).compute(); });
    }

  private:
    static constexpr int kOutputs = kScheme.kOutputs, kTaps = kScheme.kTaps;
    static constexpr int kProducts = kScheme.kProducts, kSlots = kScheme.kSlots;  // along one side
    static constexpr int kSquare = kProducts * kProducts;
    static constexpr auto kInputTransform = kScheme.input;
    static constexpr auto kFilterTransform = kScheme.filter;
    static constexpr auto kCotangentTransform = kScheme.output;
    static constexpr auto kOutputTransform = kScheme.output.transposed();
    static constexpr auto kGradientTransform = kScheme.filter.transposed();

    // A narrow layer keeps U and dU for all its panels, and takes small blocks. Those of a wide
    // layer would not stay in the cache, so they are transformed anew for each block, and the
    // blocks are large.
    static constexpr Index kMaxCachedFloats = 1400 << 10;
    static constexpr Index kNarrowBlockTiles = 24;
    static constexpr Index kWideBlockFloats = 1200 << 10;  // the size of V

    const Convolution job_;
    const Slice slice_;
    const Team& team_ = slice_.team;
    const Tiling tiling_ = tiling_of(job_.output_shape);
    const Index channels_ = job_.input_shape.channels;
    const Index tile_stride_ = padded_stride(channels_);
    const Index slot_stride_ = padded_stride(channels_ * kPanel);
    const Index weights_size_ = kSlots * kSlots * slot_stride_;  // of U or dU, for one panel
    const bool narrow_ =
        slice_.panels.size() * weights_size_ * (job_.cotangent.data ? 2 : 1) <= kMaxCachedFloats;
    const Index wide_block_ =
        max(kNarrowBlockTiles, kWideBlockFloats / (kSquare * tile_stride_));
    const Index block_ =
        even_block_size(slice_.rows.size(), narrow_ ? kNarrowBlockTiles : wide_block_);
    const Index cached_panels_ = narrow_ && slice_.rows.size() > block_ ? slice_.panels.size() : 1;

    const Buffer<Value> input_memory_{team_, kSquare * padded_stride(block_ * tile_stride_)};
    const Buffer<float> result_memory_{team_, kSquare * padded_stride(block_ * kPanel)};
    const Buffer<float> weights_{team_, job_.output.data ? cached_panels_ * weights_size_ : 0};
    const Buffer<float> gradients_{team_, job_.cotangent.data ? cached_panels_ * weights_size_ : 0};
    const Products<Value> inputs_{input_memory_.data(), tile_stride_,
                                  padded_stride(block_ * tile_stride_)};
    // P, until M takes its place.
    const Products<float> results_{result_memory_.data(), kPanel, padded_stride(block_ * kPanel)};
    const GroupedColumns left_inputs_{team_, job_.output.data ? block_ : 0, channels_, kSquare};
    const GroupedRows grouped_inputs_{team_, job_.cotangent.data ? block_ : 0, tile_stride_,
                                      kSquare};
    const GroupedRows grouped_cotangents_{team_, block_, kPanel};

    // One product's V, as the factor of the results and as that of the gradients.
    struct Factors {
        LeftFactor for_results;
        const float* for_gradients;
    };

    Winograd(const Convolution& job, const Slice& slice) : job_(job), slice_(slice) {}

    static Tiling tiling_of(const Shape& output) {
        return {divide_up(output.height, kOutputs), divide_up(output.width, kOutputs)};
    }

    static Index tiles_in(const Shape& output) {
        return output.images * tiling_of(output).rows * tiling_of(output).columns;
    }

    void compute() const {
        if (team_.out_of_memory()) return;
        for (Index first = slice_.rows.begin; first < slice_.rows.end; first += block_) {
            const Range tiles{first, min(first + block_, slice_.rows.end)};
            transform_maps<kInputTransform, kScheme.step>(job_.input, job_.input_shape,
                                                          job_.padding, tiling_, tiles,
                                                          {0, channels_}, inputs_);
            Factors factors[kSquare];
            for (int product = 0; product < kSquare; product++)
                factors[product] = factors_of(product, tiles.size());
            for (Index panel = slice_.panels.begin; panel < slice_.panels.end; panel++)
                compute_panel(factors, tiles, panel);
            slice_.sums.flush();
        }
    }

    NO_INLINE Factors factors_of(int product, Index tiles) const {
        const Value* const inputs = inputs_.data + product * inputs_.product_stride;
        Factors factors{};
        if (job_.output.data)
            factors.for_results = left_inputs_.of(inputs, tile_stride_, tiles, product);
        if (job_.cotangent.data)
            factors.for_gradients = grouped_inputs_.of(inputs, tiles, channels_, product);
        return factors;
    }

    void compute_panel(const Factors* factors, Range tiles, Index panel) const {
        const bool first_block = tiles.begin == slice_.rows.begin;
        const bool last_block = tiles.end == slice_.rows.end;
        // Whether U and dU hold nothing of this panel yet.
        const bool first_visit = first_block || !narrow_;
        const Index cache_offset = (panel - slice_.panels.begin) % cached_panels_ * weights_size_;
        float* const weights = job_.output.data ? weights_.data() + cache_offset : nullptr;
        float* const gradients = job_.cotangent.data ? gradients_.data() + cache_offset : nullptr;
        const Range channels = job_.channels_of(panel);
        if (weights && first_visit) transform_filters(panel, weights);
        if (gradients)
            transform_maps<kCotangentTransform, kOutputs>(job_.cotangent, job_.output_shape, 0,
                                                          tiling_, tiles, channels, results_);
        multiply_products(factors, tiles.size(), job_.vectors_in(panel), weights, gradients,
                          first_visit, plan_prefetching(tiles, panel, first_visit));
        if (weights)
            transform_results<kOutputTransform>(results_, tiling_, tiles, channels,
                                                job_.output_shape, job_.output, slice_.sums);
        if (gradients && (last_block || !narrow_))
            transform_gradients(panel, gradients, !narrow_ && !first_block);
    }

    void multiply_products(const Factors* factors, Index tiles, Index vectors, const float* weights,
                           float* gradients, bool first_visit, Prefetcher prefetcher) const {
        for (int row = 0; row < kProducts; row++) {
            for (int column = 0; column < kProducts; column++) {
                const Index slot =
                    (kScheme.slot(row) * kSlots + kScheme.slot(column)) * slot_stride_;
                const int product = row * kProducts + column;
                const Factors& inputs = factors[product];
                float* const results = results_.data + product * results_.product_stride;
                const bool accumulate_slot = !first_visit || row >= kSlots || column >= kSlots;
                if (gradients)
                    multiply_transposed(inputs.for_gradients, tile_stride_, channels_, tiles,
                                        grouped_cotangents_.of(results, tiles, vectors * kLanes),
                                        vectors, gradients + slot, accumulate_slot, prefetcher);
                if (weights)
                    multiply(inputs.for_results, tiles, channels_, weights + slot, vectors,
                             results, prefetcher);
            }
        }
    }

    // Computes U for one panel.
    NO_INLINE void transform_filters(Index panel, float* weights) const {
        const Index width = job_.channels_of(panel).size();
        const float* packed = job_.packed + panel * job_.panel_size();
        constexpr Index kFilterFloats = kTaps * kTaps * kPanel;
        const Index slot_stride = slot_stride_;  // or else it is loaded again after every store
#ifdef BF16
        for (Index input = 0; input < channels_;
             input += kGroup, packed += kGroup * kFilterFloats, weights += kPanel) {
            for (Index lane = 0; lane < width; lane += kLanes) {
                alignas(64) float members[kGroup][kSlots * kSlots * kLanes];
                NO_UNROLL for (int member = 0; member < kGroup; member++) {
                    const float* const filter = packed + member * kFilterFloats + lane;
                    transform_square<kFilterTransform>(filter, kPanel, members[member], kLanes,
                                                       false);
                }
                UNROLL for (int slot = 0; slot < kSlots * kSlots; slot++)
                    store(weights + lane + slot * slot_stride,
                          load_group(members[0] + slot * kLanes, members[1] + slot * kLanes));
            }
        }
#else
        for (Index input = 0; input < channels_; input++)
            for (Index lane = 0; lane < width; lane += kLanes)
                transform_square<kFilterTransform>(packed + input * kFilterFloats + lane, kPanel,
                                                   weights + input * kPanel + lane, slot_stride,
                                                   false);
        for (int slot = 0; slot < kSlots * kSlots; slot++) {
            float* const rows = weights + slot * slot_stride;
            group_rows(rows, kPanel, channels_, width, rows);
        }
#endif
    }

    // Turns one panel's dU into its part of the filters' gradient.
    NO_INLINE void transform_gradients(Index panel, const float* gradients, bool accumulate) const {
        const Index width = job_.channels_of(panel).size();
        const Index slot_stride = slot_stride_;
        float* packed = slice_.filter_gradient + panel * job_.panel_size();
        for (Index input = 0; input < channels_;
             input++, packed += kTaps * kTaps * kPanel, gradients += kPanel)
            for (Index lane = 0; lane < width; lane += kLanes)
                transform_square<kGradientTransform>(gradients + lane, slot_stride, packed + lane,
                                                     kPanel, accumulate);
    }

    // Each panel's products fetch the filters that come next, and a part of the maps that the next
    // block will touch.
    Prefetcher plan_prefetching(Range tiles, Index panel, bool first_visit) const {
        Prefetcher prefetcher;
        if (tiles.end < slice_.rows.end) {
            // A tile needs all its rows of pixels, so stay a row of tiles ahead.
            const Index start = tiles.end + tiling_.columns;
            const Index tile_count = tiles_in(job_.output_shape);
            const Range next = Range{start, start + block_}
                                   .within(tile_count)
                                   .part(panel - slice_.panels.begin, slice_.panels.size());
            auto add = [&](const auto& maps, const Shape& shape) {
                const Index size = shape.pixels() * shape.channels;
                prefetcher.add(maps, next.begin * size / tile_count, next.end * size / tile_count);
            };
            // If this slice has only some of the panels, other threads are writing parts of these.
            if (slice_.panels.size() == job_.panels()) {
                add(job_.output.addend, job_.output_shape);
                add(job_.cotangent, job_.output_shape);
                add(job_.output.data, job_.output_shape);
            }
            add(job_.input, job_.input_shape);
        }
        const Index size = job_.panel_size();
        if (first_visit && panel + 1 < slice_.panels.end)
            prefetcher.add(job_.packed, (panel + 1) * size, (panel + 2) * size);
        if (job_.cotangent.data && !narrow_)
            prefetcher.add(slice_.filter_gradient, panel * size, (panel + 1) * size);
        prefetcher.spread_over(kSquare * job_.strips(block_, channels_));
        return prefetcher;
    }
};
