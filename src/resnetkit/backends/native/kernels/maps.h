// Feature maps, and the parts of BatchNorm that are applied while a kernel reads them.
#pragma once

#include "activations.h"
#include "values.h"

// Maps are contiguous, with their channels last.
struct Shape {
    Index images, height, width, channels;

    Index pixels() const { return images * height * width; }
    Index offset(Index image, Index row, Index column) const {
        return ((image * height + row) * width + column) * channels;
    }
};

// Maps as a kernel sees them. `affine` is (2, channels): a shift and a scale for each channel.
//
//   without affine            data
//   with affine               ReLU(shift + scale * data)
//   with forward_output too   data + shift + 2 scale * forward_output
//
// The second applies the previous layer's BatchNorm and ReLU. In the third, `data` is the gradient
// of `forward_output`, and the other terms are the gradient that reaches it through the batch's
// statistics.
struct Source {
    const Value* data;
    const float* affine;
    const Value* forward_output;
};

// Calls work(reader). reader(channel) gives a function from a pixel's offset to one vector of its
// channels. `work` is compiled once for each kind of source, so that its loops do not branch on the
// kind.
template <class Work>
INLINE void with_reader(const Source& source, Index channels, const Work& work) {
    const Value *data = source.data, *forward_output = source.forward_output;
    const float* const affine = source.affine;
    if (!affine) {
        work([=](Index channel) {
            return [=](Index pixel) { return load(data + channel + pixel); };
        });
    } else if (!forward_output) {
        work([=](Index channel) {
            const Vec shift = load(affine + channel), scale = load(affine + channels + channel);
            return [=](Index pixel) { return relu(shift + scale * load(data + channel + pixel)); };
        });
    } else {
        work([=](Index channel) {
            const Vec shift = load(affine + channel), scale = 2 * load(affine + channels + channel);
            return [=](Index pixel) {
                return load(data + channel + pixel) +
                       (shift + scale * load(forward_output + channel + pixel));
            };
        });
    }
}
