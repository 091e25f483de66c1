// The checked operands of a layer that multiplies by panels of weights.
#pragma once

#include "epilogue.h"
#include "tile.h"
#include "window.h"

namespace onnx2jax {
namespace {

// The weights are (groups, panels, rows, width).
struct Layer {
    const Tensor &x, &w, &y;
    Window window;
    Epilogue epilogue;
    const float* bias;
    Index groups, panels, panel_rows, width;
    // Of one group.
    Index inputs = 0, outputs = 0;

    // With `by_column`, a panel is the weights of one output.
    Layer(const Call& call, Type weights, bool by_column = false)
        : x(tensor(call, kInput, Type::kFloat32, kAxes + 1)),
          w(tensor(call, kWeights, weights, 4)),
          y(tensor(call, kResult, Type::kFloat32, kAxes + 1)),
          window(call, x, y, kSizes),
          epilogue(call, kResidual, y),
          bias(optional<float>(call, kBias, Type::kFloat32, y.shape[kAxes])),
          groups(w.shape[0]),
          panels(w.shape[1]),
          panel_rows(w.shape[2]),
          width(w.shape[3]) {
        require(size_of(w) > 0 && x.shape[kAxes] > 0, "it has no weights");
        require(by_column ? width == 1 : is_panel_width(width),
                "its weights were packed for another kernel");
        inputs = x.shape[kAxes] / groups;
        outputs = y.shape[kAxes] / groups;
        require(inputs * groups == x.shape[kAxes] && outputs * groups == y.shape[kAxes],
                "its channels do not divide into its groups");
        require(panels == pieces(outputs, width), "its weights have the wrong number of outputs");
    }

    [[nodiscard]] const Word* panel(Index group, Index index, Index row = 0) const {
        const Index first = (((group * panels) + index) * panel_rows) + row;
        return static_cast<const Word*>(w.data) + (first * width);
    }

    // Where a group's channels start at a position.
    [[nodiscard]] const float* input(Index position, Index group) const {
        return floats_of(x) + (position * x.shape[kAxes]) + (group * inputs);
    }
    [[nodiscard]] Index result_at(Index position, Index group) const {
        return (position * y.shape[kAxes]) + (group * outputs);
    }

    // The columns of some panels, among those of their group.
    [[nodiscard]] Range columns(Range some) const {
        return {some.begin * width, lesser(some.end * width, outputs)};
    }
};

}  // namespace
}  // namespace onnx2jax
