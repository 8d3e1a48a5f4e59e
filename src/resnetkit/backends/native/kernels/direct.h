// Convolution as one matrix product, for the layers that Winograd's method does not suit: 1x1
// filters, and stems.
//
// This is im2col: a row of the left matrix is the patch of input under one output pixel. A task
// gathers a block of rows at a time, and multiplies it by each of its panels.
#pragma once

#include "matmul.h"
#include "slices.h"

class Direct {
  public:
    static void run(const Team& team, const Convolution& convolution) {
        const Index pixels = convolution.output_shape.pixels();
        run_in_slices(team, convolution, pixels, [](const Convolution& job, const Slice& slice) {
            Direct(job, slice).compute();
        });
    }

  private:
    static constexpr Index kBundleFloats = 48 << 10;  // the size of a bundle; see compute_output
    // Every block reads all of the filters. Where they are too many for the second-level cache,
    // blocks are larger.
    static constexpr Index kWideFloats = 128 << 10, kBlockPixels = 96, kWideBlockPixels = 396;
    // A patch is read in whole groups, or for scaling in whole vectors.
    static constexpr Index kDepthMultiple = kScaled ? kLanes : kGroup;

    const Convolution job_;
    const Slice slice_;
    const Team& team_ = slice_.team;
    const Index depth_ = job_.side * job_.side * job_.input_shape.channels;
    // A 1x1 filter's patches are the input itself, and can be multiplied where they are.
    const bool in_place_ = job_.side == 1 && job_.stride == 1 && !job_.input.affine &&
                           !job_.cotangent.data && depth_ % kDepthMultiple == 0;
    const Index stride_ = in_place_ ? depth_ : padded_stride(depth_);
    const Index filter_floats_ = groups_in(depth_) * kPanel;  // of one panel
    const bool wide_ = slice_.panels.size() * filter_floats_ > kWideFloats;
    const Index block_ =
        even_block_size(slice_.rows.size(), wide_ ? kWideBlockPixels : kBlockPixels);
    // The extra vector is for the last patch, whose rows are copied in whole vectors.
    const Buffer<Value> patches_{team_, in_place_ ? 0 : block_ * stride_ + kLanes};
    const Buffer<float> cotangents_{team_, job_.cotangent.data ? block_ * kPanel : 0};
    const GroupedColumns left_patches_{team_, job_.output.data ? block_ : 0, depth_};
    const GroupedRows grouped_patches_{team_, job_.cotangent.data ? block_ : 0, stride_};
    const GroupedRows grouped_cotangents_{team_, block_, kPanel};

    Direct(const Convolution& job, const Slice& slice) : job_(job), slice_(slice) {}

    void compute() const {
        if (team_.out_of_memory()) return;
        for (Index first = slice_.rows.begin; first < slice_.rows.end; first += block_) {
            const Range pixels{first, min(first + block_, slice_.rows.end)};
            if (!in_place_) gather_patches(pixels);
            const Value* const patches =
                in_place_ ? job_.input.data + first * stride_ : patches_.data();
            Prefetcher prefetcher =
                plan_prefetching({pixels.end, min(pixels.end + block_, slice_.rows.end)});
            if (job_.output.data)
                compute_output(left_patches_.of(patches, stride_, pixels.size()), pixels,
                               prefetcher);
            if (job_.cotangent.data) add_filter_gradient(patches, pixels, prefetcher);
            slice_.sums.flush();
        }
    }

    // A block's products fetch the maps that the next block reads.
    Prefetcher plan_prefetching(Range next) const {
        const Shape &in = job_.input_shape, &out = job_.output_shape;
        Prefetcher prefetcher;
        if (slice_.panels.size() == job_.panels())
            prefetcher.add(job_.cotangent, next.begin * out.channels, next.end * out.channels);
        if (job_.side == 1 && job_.stride == 1)
            prefetcher.add(job_.input, next.begin * in.channels, next.end * in.channels);
        prefetcher.spread_over(slice_.panels.size() * job_.strips(block_, depth_));
        return prefetcher;
    }

    // Fills patches_ with one row for each of these output pixels.
    NO_INLINE void gather_patches(Range pixels) const {
        const Shape in = job_.input_shape, out = job_.output_shape;
        const Index side = job_.side, step = job_.stride, padding = job_.padding, stride = stride_;
        const Index run = side * in.channels, row_stride = in.width * in.channels;
        const Index last_corner =
            in.pixels() * in.channels - (side - 1) * row_stride - round_up(run, kLanes);
        const Source input = job_.input;
        Index image = pixels.begin / (out.height * out.width);
        Index row = pixels.begin / out.width % out.height, column = pixels.begin % out.width;
        for (Value *patch = patches_.data(), *end = patch + pixels.size() * stride; patch < end;
             patch += stride) {
            const Index top = row * step - padding, left = column * step - padding;
            const Index corner = in.offset(image, top, left);
            const bool inside =
                top >= 0 && left >= 0 && top + side <= in.height && left + side <= in.width;
            if (input.affine) {  // only 1x1 filters without padding are given one
                read_channels(input, in.channels, corner, {0, in.channels}, patch);
            } else if (inside && corner <= last_corner) {
                // With the channels last, each row of a patch is one run of memory. It is copied in
                // whole vectors, and the next row overwrites the excess.
                for (Index line = 0; line < side; line++)
                    for (Index at = 0; at < run; at += kLanes)
                        memcpy(patch + line * run + at,
                                    input.data + corner + line * row_stride + at,
                                    kLanes * sizeof(Value));
            } else {
                copy_edge_patch(image, top, left, patch);
            }
            if (depth_ % kDepthMultiple) store(patch + depth_, Vec{});  // zeros complete it
            if (++column == out.width) column = 0, row++;
            if (row == out.height) row = 0, image++;
        }
    }

    template <class Element>
    static INLINE void read_channels(const Source& source, Index channels, Index pixel,
                                     Range wanted, Element* to) {
        with_reader(source, channels, [&](auto reader) INLINE_LAMBDA {
            for (Index at = 0; at < wanted.size(); at += kLanes)
                store(to + at, reader(wanted.begin + at)(pixel));
        });
    }

    // For a patch that reaches outside the image, where it is zero.
    void copy_edge_patch(Index image, Index top, Index left, Value* patch) const {
        const Shape& in = job_.input_shape;
        const Range rows = Range{-top, in.height - top}.within(job_.side);
        const Range columns = Range{-left, in.width - left}.within(job_.side);
        memset(patch, 0, depth_ * sizeof(Value));
        for (Index row = rows.begin; row < rows.end; row++)
            memcpy(patch + (row * job_.side + columns.begin) * in.channels,
                        job_.input.data + in.offset(image, top + row, left + columns.begin),
                        columns.size() * in.channels * sizeof(Value));
    }

    // Panels are taken in bundles that stay in the second-level cache while every strip of the
    // block passes them.
    NO_INLINE void compute_output(LeftFactor patches, Range pixels, Prefetcher& prefetcher) const {
        const Index bundle = max(1, kBundleFloats / filter_floats_);
        for (Index first = slice_.panels.begin; first < slice_.panels.end; first += bundle) {
            const Index end = min(first + bundle, slice_.panels.end);
            Prefetcher bundle_prefetcher;
            // Groups of two leave gaps between the panels.
            if (pixels.begin == slice_.rows.begin && kGroup == 1)
                bundle_prefetcher.add(job_.packed, end * job_.panel_size(),
                                      min(end + bundle, slice_.panels.end) * job_.panel_size());
            bundle_prefetcher.spread_over(divide_up(pixels.size(), kStripRows) * (end - first));
            for (Index row = 0, height; row < pixels.size(); row += height) {
                height = strip_height(pixels.size() - row);
                for (Index panel = first; panel < end; panel++) {
                    prefetcher.step();
                    bundle_prefetcher.step();
                    compute_strip(patches.from_row(row), pixels.begin + row, height, panel);
                }
            }
        }
    }

    // Computes and writes one panel's channels of `rows` output pixels, from `pixel` on.
    INLINE void compute_strip(LeftFactor patches, Index pixel, Index rows, Index panel) const {
        const Index channels = job_.output_shape.channels;
        const Output& output = job_.output;
        const Value* const read = output.gate ? output.gate : output.addend;
        for (Index row = 0; row < rows; row++) {
            UNROLL for (int line = 0; line < kPanel; line += kLineFloats * kValuesPerFloat) {
                const Index at = (pixel + row) * channels + panel * kPanel + line;
                __builtin_prefetch(output.data + at);
                if (read) __builtin_prefetch(read + at);
            }
        }
        const float* const filters = job_.packed + panel * job_.panel_size();
        auto finish = [&](int vector, Index count, auto value_in) INLINE_LAMBDA {
            with_writer(output, channels, panel * kPanel + vector * kLanes, slice_.sums,
                        [&](auto write) INLINE_LAMBDA {
                UNROLL for (int row = 0; row < kStripRows; row++) {
                    if (row < count) write((pixel + row) * channels, value_in(row));
                }
            });
        };
        const Index vectors = job_.vectors_in(panel);
        if (rows == kStripRows && vectors == kPanelVectors) {  // straight from the registers
            return multiply_strip<kStripRows, kPanelVectors>(
                patches.data, patches.stride, kValuesPerFloat, filters, depth_,
                [&](int vector, const Vec* values) INLINE_LAMBDA {
                    finish(vector, kStripRows, [=](int row) { return values[row]; });
                });
        }
        float product[kStripRows][kPanel];
        Prefetcher no_prefetching;
        multiply(patches, rows, depth_, filters, vectors, product[0], no_prefetching);
        for (int vector = 0; vector < vectors; vector++)
            finish(vector, rows, [&](int row) { return load(product[row] + vector * kLanes); });
    }

    // Adds transpose(patches) x cotangent to each panel of the filters' gradient.
    void add_filter_gradient(const Value* patches, Range pixels, Prefetcher& prefetcher) const {
        const Index channels = job_.output_shape.channels;
        const float* const grouped = grouped_patches_.of(patches, pixels.size(), depth_);
        for (Index panel = slice_.panels.begin; panel < slice_.panels.end; panel++) {
            const Index vectors = job_.vectors_in(panel);
            const Range wanted = job_.channels_of(panel);
            for (Index row = 0; row < pixels.size(); row++)
                read_channels(job_.cotangent, channels, (pixels.begin + row) * channels, wanted,
                              cotangents_.data() + row * kPanel);
            multiply_transposed(
                grouped, stride_, depth_, pixels.size(),
                grouped_cotangents_.of(cotangents_.data(), pixels.size(), wanted.size()), vectors,
                slice_.filter_gradient + panel * job_.panel_size(),
                pixels.begin > slice_.rows.begin, prefetcher);
        }
    }
};
