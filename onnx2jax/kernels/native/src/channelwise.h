// Windows that treat each channel by itself: depthwise convolution and max pooling.
#pragma once

#include "epilogue.h"
#include "window.h"

namespace onnx2jax {
namespace {

// Its weights are (cells, channels), with the channels padded to whole vectors.
struct Weighted {
    const float *weights, *bias;
    Index stride;

    [[nodiscard]] INLINE Floats start(Index channel, Index lanes) const {
        return bias ? load(bias + channel, lanes) : Floats{};
    }
    [[nodiscard]] INLINE Floats weight(Index cell, Index channel) const {
        return load(weights + (cell * stride) + channel);
    }
    static INLINE Floats combine(Floats sum, Floats x, Floats w) { return sum + (x * w); }
};

struct Largest {
    static INLINE Floats start(Index /*channel*/, Index /*lanes*/) { return all(-kInfinity); }
    static INLINE Floats weight(Index /*cell*/, Index /*channel*/) { return Floats{}; }
    static INLINE Floats combine(Floats peak, Floats x, Floats /*w*/) { return larger(peak, x); }
};

template <class Reduction>
struct Channelwise {
    const Window& window;
    const Epilogue& epilogue;
    Reduction reduction;
    const float* x;
    float* y;
    Index channels;

    // Neighbouring positions that have the same cells on data.
    struct Stretch {
        Index input, result;
        Range zs, ys, xs;
    };

    // `lanes` is what a single vector has.
    template <int kPositions, int kVectors>
    INLINE void reduce(const Stretch& stretch, Index channel, Index lanes) const {
        const Axis& width = window.axes[3];
        const Index apart = width.stride * channels;
        const Index step = width.dilation * channels;
        Floats sums[kPositions][kVectors];
        UNROLLED for (int j = 0; j < kVectors; ++j) {
            const Floats start = reduction.start(channel + (j * kLanes), lanes);
            UNROLLED for (int i = 0; i < kPositions; ++i) sums[i][j] = start;
        }
        for (Index z = stretch.zs.begin; z < stretch.zs.end; ++z) {
            for (Index row = stretch.ys.begin; row < stretch.ys.end; ++row) {
                const Index first = ((z * window.axes[2].cells) + row) * width.cells;
                Index at = ((stretch.input + window.cell_at(z, row, stretch.xs.begin)) * channels) +
                           channel;
                for (Index cell = stretch.xs.begin; cell < stretch.xs.end; ++cell, at += step) {
                    UNROLLED for (int j = 0; j < kVectors; ++j) {
                        const Floats w = reduction.weight(first + cell, channel + (j * kLanes));
                        UNROLLED for (int i = 0; i < kPositions; ++i) {
                            const Floats value = load(x + at + (i * apart) + (j * kLanes), lanes);
                            sums[i][j] = Reduction::combine(sums[i][j], value, w);
                        }
                    }
                }
            }
        }
        UNROLLED for (int i = 0; i < kPositions; ++i) {
            float* to = y + ((stretch.result + i) * channels) + channel;
            UNROLLED for (int j = 0; j < kVectors; ++j) store(to + (j * kLanes), sums[i][j], lanes);
        }
    }

    template <int kPositions, int kVectors>
    void reduce_channels(const Stretch& stretch) const {
        Index channel = 0;
        for (; channel + (kVectors * kLanes) <= channels; channel += kVectors * kLanes) {
            reduce<kPositions, kVectors>(stretch, channel, kLanes);
        }
        for (; channel + kLanes <= channels; channel += kLanes) {
            reduce<kPositions, 1>(stretch, channel, kLanes);
        }
        if (channel < channels) reduce<kPositions, 1>(stretch, channel, channels - channel);
    }

    // `count` positions of one row, from `place` on.
    void reduce_row(Place place, Index count) const {
        const Axis& width = window.axes[3];
        const Range zs = window.cells_inside(place, 1);
        const Range ys = window.cells_inside(place, 2);
        Stretch stretch{window.input_at(place), window.result_at(place), zs, ys, {}};
        Index finished = stretch.result;
        for (Index at = place.at[3], end = at + count; at < end;) {
            const auto are_inside = [&](Index n) {
                return at + n <= end && width.is_inside(width.start(at)) &&
                       width.is_inside(width.start(at + n - 1));
            };
            stretch.xs = width.cells_inside(width.start(at));
            const Index taken = are_inside(4) ? 4 : are_inside(2) ? 2 : 1;
            if (taken == 4) reduce_channels<4, 3>(stretch);
            if (taken == 2) reduce_channels<2, 4>(stretch);
            if (taken == 1) reduce_channels<1, 6>(stretch);
            at += taken;
            stretch.input += taken * width.stride;
            stretch.result += taken;
            if (at == end || (stretch.result - finished) * channels >= 1024) {
                epilogue.finish(finished * channels, (stretch.result - finished) * channels);
                finished = stretch.result;
            }
        }
    }

    void run(const Call& call) const {
        const Index cost = (window.cells() + 4) * pieces(channels, kLanes);
        in_shares(call, window.positions(), cost, [&](Range some) {
            for (Index position = some.begin; position < some.end;) {
                const Place place = window.place(position);
                const Index count =
                    lesser(window.axes[3].results - place.at[3], some.end - position);
                reduce_row(place, count);
                position += count;
            }
        });
    }
};

template <class Reduction>
void slide(const Call& call, const Reduction& reduction) {
    const Tensor& x = call.tensors.items[kInput];
    const Tensor& y = tensor(call, kResult, Type::kFloat32, kAxes + 1);
    require(x.shape[kAxes] == y.shape[kAxes], "its result has other channels than its input");
    const Window window(call, x, y, kSizes);
    const Epilogue epilogue(call, kResidual, y);
    const Index channels = x.shape[kAxes];
    Channelwise<Reduction>{window, epilogue, reduction, floats_of(x), floats_of(y), channels}.run(
        call);
}

inline void depthwise_convolution(const Call& call) {
    require_counts(call, kResult + 1, kWindowIntegers);
    const Tensor& x = tensor(call, kInput, Type::kFloat32, kAxes + 1);
    const Tensor& w = tensor(call, kWeights, Type::kFloat32, 2);
    const Index channels = x.shape[kAxes];
    const Index cells = Window(call, x, x, kSizes).cells();
    require(w.shape[0] == cells && w.shape[1] == rounded_up(channels, kLanes),
            "its weights do not fit its input");
    const auto* bias = optional<float>(call, kBias, Type::kFloat32, channels);
    slide(call, Weighted{floats_of(w), bias, w.shape[1]});
}

// It has a layer's operands, and ignores the weights and the bias.
inline void max_pool(const Call& call) {
    require_counts(call, kResult + 1, kWindowIntegers);
    tensor(call, kInput, Type::kFloat32, kAxes + 1);
    slide(call, Largest{});
}

}  // namespace
}  // namespace onnx2jax
