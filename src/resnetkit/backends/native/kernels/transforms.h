// Winograd's transforms in two dimensions: of feature maps, of the products' results, and of one
// small square.
//
// Maps are taken a run at a time: tiles that are side by side in an image, for a cache line's worth
// of channels. The transform goes first down the columns of the whole run, into a small buffer, and
// then along the rows of each tile. Columns that two tiles share are thus read and transformed
// once.
#pragma once

#include "convolution.h"
#include "schemes.h"

// Tiles are numbered image by image and row by row.
struct Tiling {
    Index rows, columns;  // of tiles, in one image
};

struct Run {
    Index image, row, column;  // of the first tile
    Index tiles;
    Index index;  // of the first tile, in its block
};

// The width of the widest run, whose buffer must leave room in the first-level cache.
constexpr int kRunPixels = 40;

// Calls work(run) for `tiles`, cut into runs of at most `longest` tiles.
template <class Work>
INLINE void for_each_run(Tiling tiling, Range tiles, Index longest, const Work& work) {
    Run run{tiles.begin / (tiling.rows * tiling.columns),
            tiles.begin / tiling.columns % tiling.rows, tiles.begin % tiling.columns, 0, 0};
    for (; run.index < tiles.size(); run.index += run.tiles) {
        run.tiles = min(longest, min(tiles.size() - run.index, tiling.columns - run.column));
        work(run);
        if ((run.column += run.tiles) == tiling.columns) run.column = 0, run.row++;
        if (run.row == tiling.rows) run.row = 0, run.image++;
    }
}

// One matrix of (tiles, channels) for each of a tile's products. `data` is at the first channel
// that is being worked on.
template <class Element>
struct Products {
    Element* data;
    Index tile_stride, product_stride;
};

// Transforms the tiles of `source`, which start kStep pixels apart. Outside the image it counts as
// zero.
template <const auto& kMatrix, int kStep, class Element>
NO_INLINE void transform_maps(const Source& source, const Shape shape, Index padding, Tiling tiling,
                              Range tiles, Range channels, const Products<Element> products) {
    constexpr int kSide = kMatrix.kColumns, kProducts = kMatrix.kRows;
    static_assert(kSide <= kRunPixels && kSide < 32,
                  "a tile must fit in a run, and its rows in row_bits");
    alignas(64) float first_pass[kProducts][kRunPixels][kLineFloats];
    const Index row_stride = shape.width * shape.channels;
    for_each_run(tiling, tiles, (kRunPixels - kSide) / kStep + 1, [&](const Run run) INLINE_LAMBDA {
        const Index top = run.row * kStep - padding, left = run.column * kStep - padding;
        const Index width = (run.tiles - 1) * kStep + kSide;
        const Index corner = shape.offset(run.image, top, left);
        const Range rows = Range{-top, shape.height - top}.within(kSide);
        const Range columns = Range{-left, shape.width - left}.within(width);
        const unsigned row_bits = (1u << rows.end) - (1u << rows.begin);  // those in the image
        // Columns to the left and the right of the image are zero.
        const Range margins[] = {{0, columns.begin}, {columns.end, width}};
        for (const Range outside : margins)
            for (Index column = outside.begin; column < outside.end; column++) {
                UNROLL for (int row = 0; row < kProducts; row++) {
                    UNROLL for (int lane = 0; lane < kLineFloats; lane += kLanes)
                        store(first_pass[row][column] + lane, Vec{});
                }
            }

        for (Index first = channels.begin; first < channels.end; first += kLineFloats) {
            const Index lanes = min(kLineFloats, channels.end - first);
            with_reader(source, shape.channels, [&](auto reader) INLINE_LAMBDA {
                for (Index lane = 0; lane < lanes; lane += kLanes) {
                    const auto read = reader(first + lane);
                    for (Index column = columns.begin; column < columns.end; column++) {
                        Vec values[kSide], result[kProducts];
                        const Index at = corner + column * shape.channels;
                        UNROLL for (int row = 0; row < kSide; row++)
                            values[row] = __builtin_expect(row_bits >> row & 1, 1)
                                              ? read(at + row * row_stride)
                                              : Vec{};
                        apply<kMatrix>(values, result);
                        UNROLL for (int row = 0; row < kProducts; row++)
                            store(first_pass[row][column] + lane, result[row]);
                    }
                }
            });
            NO_UNROLL for (int row = 0; row < kProducts; row++) {
                Element* to = products.data + row * kProducts * products.product_stride +
                              run.index * products.tile_stride + first - channels.begin;
                for (Index tile = 0; tile < run.tiles; tile++, to += products.tile_stride) {
                    NO_UNROLL for (Index lane = 0; lane < lanes; lane += kLanes) {
                        Vec values[kSide], result[kProducts];
                        UNROLL for (int at = 0; at < kSide; at++)
                            values[at] = load(first_pass[row][tile * kStep + at] + lane);
                        apply<kMatrix>(values, result);
                        UNROLL for (int at = 0; at < kProducts; at++)
                            store(to + at * products.product_stride + lane, result[at]);
                    }
                }
            }
        }
    });
}

// Turns the products' results into pixels, and writes those that are inside the image. Here the
// rows come first.
template <const auto& kMatrix>
NO_INLINE void transform_results(const Products<float> products, Tiling tiling, Range tiles,
                                 Range channels, const Shape shape, const Output output,
                                 const ChannelSums::Part& sums) {
    constexpr int kProducts = kMatrix.kColumns, kSide = kMatrix.kRows;
    alignas(64) float first_pass[kProducts][kRunPixels][kLineFloats];
    const Index row_stride = shape.width * shape.channels;
    for_each_run(tiling, tiles, kRunPixels / kSide, [&](const Run run) INLINE_LAMBDA {
        const Index top = run.row * kSide, left = run.column * kSide;
        const Index corner = shape.offset(run.image, top, left);
        const Index height = min(kSide, shape.height - top);
        const Index width = min(run.tiles * kSide, shape.width - left);
        for (Index first = channels.begin; first < channels.end; first += kLineFloats) {
            const Index lanes = min(kLineFloats, channels.end - first);
            NO_UNROLL for (int row = 0; row < kProducts; row++) {
                const float* from = products.data + row * kProducts * products.product_stride +
                                    run.index * products.tile_stride + first - channels.begin;
                for (Index tile = 0; tile < run.tiles; tile++, from += products.tile_stride) {
                    NO_UNROLL for (Index lane = 0; lane < lanes; lane += kLanes) {
                        Vec values[kProducts], result[kSide];
                        UNROLL for (int at = 0; at < kProducts; at++)
                            values[at] = load(from + at * products.product_stride + lane);
                        apply<kMatrix>(values, result);
                        UNROLL for (int at = 0; at < kSide; at++)
                            store(first_pass[row][tile * kSide + at] + lane, result[at]);
                    }
                }
            }
            for (Index lane = 0; lane < lanes; lane += kLanes) {
                with_writer(output, shape.channels, first + lane, sums,
                            [&](auto write) INLINE_LAMBDA {
                    for (Index column = 0; column < width; column++) {
                        Vec values[kProducts], result[kSide];
                        UNROLL for (int row = 0; row < kProducts; row++)
                            values[row] = load(first_pass[row][column] + lane);
                        apply<kMatrix>(values, result);
                        const Index at = corner + column * shape.channels;
                        UNROLL for (int row = 0; row < kSide; row++) {
                            if (row < height) write(at + row * row_stride, result[row]);
                        }
                    }
                });
            }
        }
    });
}

// kMatrix x square x transpose(kMatrix), for squares whose values are a stride apart. With
// `accumulate`, it is added.
template <const auto& kMatrix>
INLINE void transform_square(const float* from, Index from_stride, float* to, Index to_stride,
                             bool accumulate) {
    constexpr int kBefore = kMatrix.kColumns, kAfter = kMatrix.kRows;
    Vec first_pass[kAfter][kBefore];
    UNROLL for (int column = 0; column < kBefore; column++) {
        Vec values[kBefore], result[kAfter];
        UNROLL for (int row = 0; row < kBefore; row++)
            values[row] = load(from + (row * kBefore + column) * from_stride);
        apply<kMatrix>(values, result);
        UNROLL for (int row = 0; row < kAfter; row++)
            first_pass[row][column] = result[row];
    }
    NO_UNROLL for (int row = 0; row < kAfter; row++) {
        Vec values[kBefore], result[kAfter];
        UNROLL for (int column = 0; column < kBefore; column++)
            values[column] = first_pass[row][column];
        apply<kMatrix>(values, result);
        UNROLL for (int column = 0; column < kAfter; column++, to += to_stride)
            store(to, accumulate ? load(to) + result[column] : result[column]);
    }
}
