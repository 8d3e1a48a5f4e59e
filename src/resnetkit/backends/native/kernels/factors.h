// Turning matrices into the factors that a product multiplies: groups (see values.h) along the
// depth that it sums over.
//
// With 16-bit integers, each line of a factor along that depth is scaled to a Euclidean length just
// under 2^15, and rounded. No element can then pass 2^15. By the Cauchy-Schwarz inequality, no sum
// of two lines' products can pass 2^31 either, whatever the depth. So nothing overflows, and no
// calibration is needed. After a line's last group comes its unit: the float that 1 stands for.
#pragma once

#include "threads.h"
#include "values.h"

constexpr Index groups_in(Index values) { return divide_up(values, kGroup); }

// The floats that a line of so many values takes in a factor.
constexpr Index grouped_size(Index values) { return groups_in(values) + kScaled; }

#ifdef INT16

// The units of lines whose squares have these sums. A NaN or an infinity stays one, and so reaches
// the product.
INLINE Vec units_for(Vec squares) {
    constexpr float kLength = 32700;
    constexpr float kLeastSquares = 1e-30f;  // which spares a line of zeros a division by 0
    Vec lengths{};
    UNROLL for (int lane = 0; lane < kLanes; lane++)
        lengths[lane] = __builtin_sqrtf(squares[lane] + kLeastSquares);
    return lengths * (1 / kLength);
}

// Each lane's lower half is the integer nearest to x * scale. Adding 1.5 * 2^23 leaves a float no
// room for a fraction, and its last bits are then that integer's.
INLINE WordVec scaled_bits(Vec x, Vec scale) { return (WordVec)(x * scale + 0x1.8p23f); }

INLINE Vec group(WordVec first, WordVec second) {
    return (Vec)((first & 0xffff) | second << kHalfBits);
}

// Joins consecutive rows of a matrix into rows of groups, and adds a row of the columns' units.
// An odd last row is joined with zeros. `width` is rounded up to whole vectors, and `to` may be
// `from`. The rows of both are `stride` apart.
INLINE void group_rows(const float* from, Index stride, Index rows, Index width, float* to) {
    const Index pairs = rows / kGroup;
    for (Index at = 0; at < width; at += kLanes) {
        const float* const column = from + at;
        const Vec odd_last = rows % kGroup ? load(column + (rows - 1) * stride) : Vec{};
        Vec squares[kGroup] = {odd_last * odd_last};
        for (Index pair = 0; pair < pairs; pair++) {
            UNROLL for (int member = 0; member < kGroup; member++) {
                const Vec value = load(column + (kGroup * pair + member) * stride);
                squares[member] += value * value;
            }
        }
        const Vec units = units_for(squares[0] + squares[1]), scale = 1 / units;
        for (Index pair = 0; pair < pairs; pair++) {
            const float* const first = column + kGroup * pair * stride;
            store(to + at + pair * stride,
                  group(scaled_bits(load(first), scale), scaled_bits(load(first + stride), scale)));
        }
        if (rows % kGroup)
            store(to + at + pairs * stride, group(scaled_bits(odd_last, scale), WordVec{}));
        store(to + at + groups_in(rows) * stride, units);
    }
}

// Returns the vector whose lane i is the sum of all the lanes of vectors[i].
template <int kCount, int... kLane>
INLINE Vec sum_each(const Vec* vectors) {
    if constexpr (sizeof...(kLane) < kLanes) {
        return sum_each<kCount, kLane..., sizeof...(kLane)>(vectors);
    } else if constexpr (kCount == 1) {
        return vectors[0];
    } else {
        const Vec first = sum_each<kCount / 2>(vectors);
        const Vec second = sum_each<kCount / 2>(vectors + kCount / 2);
        return __builtin_shufflevector(first, second, 2 * kLane...) +
               __builtin_shufflevector(first, second, 2 * kLane + 1 ...);
    }
}

// Joins the neighbouring columns of a matrix into groups, and ends each row with its unit. Rows
// must go on with zeros to a whole vector.
INLINE void group_columns(const float* from, Index from_stride, Index rows, Index depth, float* to,
                          Index to_stride) {
    for (Index first = 0; first < rows; first += kLanes) {
        const Index count = min(kLanes, rows - first);
        const float* lines[kLanes];
        UNROLL for (int row = 0; row < kLanes; row++)
            lines[row] = from + (first + min(row, count - 1)) * from_stride;
        Vec squares[kLanes] = {};
        for (Index at = 0; at < depth; at += kLanes) {
            UNROLL for (int row = 0; row < kLanes; row++)
                squares[row] += load(lines[row] + at) * load(lines[row] + at);
        }
        float units[kLanes], scales[kLanes];
        store(units, units_for(sum_each<kLanes>(squares)));
        store(scales, 1 / load(units));
        for (Index row = 0; row < count; row++) {
            float* const groups = to + (first + row) * to_stride;
            const Vec scale = broadcast(scales[row]);
            for (Index at = 0; at < depth; at += kLanes)
                *reinterpret_cast<UnalignedHalfVec*>(groups + at / kGroup) =
                    __builtin_convertvector(scaled_bits(load(lines[row] + at), scale), HalfVec);
            groups[groups_in(depth)] = units[row];
        }
    }
}

#elif defined(BF16)

// Joins consecutive rows of a matrix into rows of groups, which are the same number of elements
// apart. An odd last row is joined with zeros. `width` is rounded up to whole vectors, and `to` may
// be `from`.
template <class Element>
INLINE void group_rows(const Element* from, Index stride, Index rows, Index width, float* to) {
    for (; rows >= kGroup; rows -= kGroup, from += kGroup * stride, to += stride)
        for (Index at = 0; at < width; at += kLanes)
            store(to + at, load_group(from + at, from + stride + at));
    for (Index at = 0; rows && at < width; at += kLanes)
        store(to + at, group(load(from + at), Vec{}));
}

#else

INLINE void group_rows(const float*, Index, Index, Index, float*) {}

#endif

// Room for `count` factors whose rows a product sums over. Floats need none, because they are
// multiplied as they are.
class GroupedRows {
  public:
    GroupedRows(const Team& team, Index max_rows, Index stride, Index count = 1)
        : stride_(stride),
          size_(kGroup > 1 ? padded_stride(grouped_size(max_rows) * stride) : 0),
          memory_(team, count * size_) {}

    template <class Element>
    INLINE const float* of(const Element* matrix, [[maybe_unused]] Index rows,
                           [[maybe_unused]] Index width, [[maybe_unused]] Index index = 0) const {
        if constexpr (kGroup == 1) {
            return matrix;
        } else {
            float* const factor = memory_.data() + index * size_;
            group_rows(matrix, stride_, rows, width, factor);
            return factor;
        }
    }

  private:
    Index stride_, size_;
    Buffer<float> memory_;
};

// A factor whose columns a product sums over.
struct LeftFactor {
    const Value* data;
    Index stride;

    LeftFactor from_row(Index row) const { return {data + row * stride, stride}; }
};

// Room for `count` of those. Only integers need any, since other neighbours are groups as they are.
class GroupedColumns {
  public:
    GroupedColumns(const Team& team, Index max_rows, Index depth, Index count = 1)
        : depth_(depth),
          stride_(round_up(depth, kLanes) / kGroup + 1),
          size_(kScaled ? padded_stride(max_rows * stride_) : 0),
          memory_(team, count * size_) {}

    INLINE LeftFactor of(const Value* matrix, Index stride, [[maybe_unused]] Index rows,
                         [[maybe_unused]] Index index = 0) const {
#ifdef INT16
        float* const factor = memory_.data() + index * size_;
        group_columns(matrix, stride, rows, depth_, factor, stride_);
        return {factor, stride_};
#else
        return {matrix, stride};
#endif
    }

  private:
    [[maybe_unused]] Index depth_;
    Index stride_, size_;
    Buffer<float> memory_;
};
