// Packing a layer's weights within the call, for those that differ from one call to the next.
//
// It gives the panels of packing.py. As a step of its own in the program, XLA would pack all layers
// first, and so keep none of them in the cache.
#pragma once

#include "tile.h"
#include "transpose.h"
#include "window.h"

namespace onnx2jax {
namespace {

// The weights are (groups, outputs, inputs, cells), or else (1, inputs, outputs, 1). The cells come
// in lines, and a line in pieces of a few taps. A transform takes those to the points that are
// stored. A panel has a row for each point, piece and input, in that order.
class Packer {
public:
    // It follows a layer's operands, as (points, taps).
    static constexpr Index kTransform = kSizes + 1;
    // The panels' width, whether the outputs come first, and the cells in a line.
    static constexpr Index kIntegers = 3;

    explicit Packer(const Call& call)
        : w_(tensor(call, kWeights, Type::kFloat32, 4)),
          transform_(floats_of(tensor(call, kTransform, Type::kFloat32, 2))),
          width_(call.integers.items[kWindowIntegers]),
          by_output_(call.integers.items[kWindowIntegers + 1] != 0),
          line_(call.integers.items[kWindowIntegers + 2]),
          outputs_(w_.shape[by_output_ ? 1 : 2]),
          inputs_(w_.shape[by_output_ ? 2 : 1]),
          cells_(w_.shape[3]),
          points_(call.tensors.items[kTransform].shape[0]),
          taps_(call.tensors.items[kTransform].shape[1]) {
        require(size_of(w_) > 0 && is_panel_width(width_), "it has no weights to pack");
        require(by_output_ || cells_ == 1, "its weights have the inputs first, but a window");
        require(line_ > 0 && cells_ % line_ == 0, "its cells do not divide into lines");
        require(points_ > 0 && points_ <= kMostPoints && taps_ > 0 && taps_ <= kMostTaps &&
                    taps_ <= line_,
                "its transform has an odd size");
    }

    // One that stores the taps themselves.
    [[nodiscard]] Packer untransformed() const {
        static constexpr float kOne = 1;
        Packer plain = *this;
        plain.transform_ = &kOne;
        plain.points_ = plain.taps_ = 1;
        return plain;
    }

    [[nodiscard]] Tensor packed(void* data) const {
        const Index rows = points_ * piece_count() * inputs_;
        return {data, Type::kFloat32, 4, {w_.shape[0], pieces(outputs_, width_), rows, width_}};
    }

    // Whether the weights are just a matrix. If so, its lines have an output each, or an input
    // each.
    [[nodiscard]] bool is_plain() const { return cells_ * points_ == 1; }
    [[nodiscard]] bool is_by_output() const { return by_output_; }
    [[nodiscard]] Index outputs() const { return outputs_; }

    void run(const Call& call, const Tensor& to) const {
        const Index each = rounded_up(pieces(kRowsAtOnce, cells_), cells_ < kLine ? kLine : 1);
        const Index blocks = pieces(inputs_, each);
        const Index panels = to.shape[0] * to.shape[1];
        const Index cost = 8 * to.shape[2] / blocks * (width_ / kLanes);
        in_shares(call, panels * blocks, cost, [&](Range some) {
            for (Index task = some.begin; task < some.end; ++task) {
                // Either way, it reads the weights in the order in which they lie.
                const Index panel = by_output_ ? task / blocks : task % panels;
                const Index first = (by_output_ ? task % blocks : task / panels) * each;
                pack(panel / to.shape[1], panel % to.shape[1] * width_,
                     {first, lesser(first + each, inputs_)},
                     floats_of(to) + (panel * to.shape[2] * width_));
            }
        });
    }

private:
    static constexpr Index kMostPoints = 36;
    static constexpr Index kMostTaps = 9;
    static constexpr Index kRowsAtOnce = 64;

    [[nodiscard]] Index piece_count() const { return cells_ / line_ * pieces(line_, taps_); }

    void pack(Index group, Index first_output, Range inputs, float* panel) const {
        const Index rows = inputs.size() * cells_;
        const Index columns = lesser(width_, outputs_ - first_output);
        float* turned =
            is_plain() ? panel + (inputs.begin * width_) : scratch_of<float>(rows * width_);
        for (Index at = 0; columns < width_ && at < rows * width_; at += kLanes) {
            store(turned + at, Floats{});
        }
        const float* w = floats_of(w_) + (group * outputs_ * inputs_ * cells_);
        if (by_output_) {
            const Index depth = inputs_ * cells_;
            const float* from = w + (first_output * depth) + (inputs.begin * cells_);
            transpose_block(from, depth, columns, rows, turned, width_);
        }
        for (Index row = 0; row < rows && !by_output_; ++row) {
            const float* from = w + ((inputs.begin + row) * outputs_) + first_output;
            float* to = turned + (row * width_);
            for_vectors(columns,
                        [=](Index at, Index lanes) { store(to + at, load(from + at, lanes)); });
        }
        if (is_plain()) return;
        if (taps_ == 1) return transform<1>(turned, inputs, panel);
        taps_ <= 3 ? transform<3>(turned, inputs, panel)
                   : transform<kMostTaps>(turned, inputs, panel);
    }

    // `turned` has a row for each input and cell.
    template <int kTaps>
    void transform(const float* turned, Range inputs, float* panel) const {
        float factors[kMostPoints][kTaps] = {};
        for (Index at = 0; at < points_ * taps_; ++at) {
            factors[at / taps_][at % taps_] = transform_[at];
        }
        const Index per_line = pieces(line_, taps_);
        const Index width = width_;
        const Index points = points_;
        const Index apart = piece_count() * inputs_ * width;
        for (Index piece = 0; piece < piece_count(); ++piece) {
            const Index first = piece % per_line * taps_;
            const Index count = lesser(taps_, line_ - first);
            const float* from = turned + (((piece / per_line * line_) + first) * width);
            float* to = panel + (((piece * inputs_) + inputs.begin) * width);
            for (Index input = 0; input < inputs.size(); ++input) {
                for (Index at = 0; at < width; at += kLanes) {
                    Floats taps[kTaps];
                    UNROLLED for (int i = 0; i < kTaps; ++i) {
                        taps[i] = i < count ? load(from + (i * width) + at) : Floats{};
                    }
                    for (Index point = 0; point < points; ++point) {
                        Floats sum = taps[0] * factors[point][0];
                        UNROLLED for (int i = 1; i < kTaps; ++i) sum += taps[i] * factors[point][i];
                        store(to + (point * apart) + at, sum);
                    }
                }
                from += cells_ * width;
                to += width;
            }
        }
    }

    const Tensor& w_;
    const float* transform_;
    Index width_;
    bool by_output_;
    Index line_, outputs_, inputs_, cells_, points_, taps_;
};

// A call that has the weights as the file does, as one that has these in their place.
class WithWeights {
public:
    WithWeights(const Call& given, const Tensor& weights) : tensors_(), call_(given) {
        for (Index at = 0; at < kResult; ++at) tensors_[at] = given.tensors.items[at];
        tensors_[kWeights] = weights;
        tensors_[kResult] = given.tensors.items[kResult + 1];
        call_.tensors = {tensors_, kResult + 1};
        call_.integers.size = kWindowIntegers;
    }

    [[nodiscard]] const Call& call() const { return call_; }

private:
    Tensor tensors_[kResult + 1];
    Call call_;
};

// Runs `kernel` on the call as it would be with packed weights.
template <class Kernel>
void with_packed(const Call& call, const Packer& packer, const Kernel& kernel) {
    const Shared<float> memory(size_of(packer.packed(nullptr)));
    packer.run(call, packer.packed(memory.items));
    kernel(WithWeights(call, packer.packed(memory.items)).call());
}

}  // namespace
}  // namespace onnx2jax
