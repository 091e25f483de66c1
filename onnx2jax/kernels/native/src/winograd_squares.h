// Winograd's method for 3x3 windows: a square of results from a patch that is two wider.
#pragma once

#include "layer.h"
#include "winograd_transforms.h"

namespace onnx2jax {
namespace {

template <int kSide>
struct Squares {
    static constexpr Index kPatch = kSide + 2;
    static constexpr Index kPoints = kPatch * kPatch;
    const Layer& layer;
    Index group = 0;
    Index rows, columns;

    explicit Squares(const Layer& given)
        : layer(given),
          rows(pieces(given.window.axes[2].results, kSide)),
          columns(pieces(given.window.axes[3].results, kSide)) {
        const Axis* axes = layer.window.axes;
        const bool is_flat = axes[1].room == 1 && axes[1].result_room == 1 && axes[1].before == 0;
        require(is_flat && axes[1].cells == 1, "it is no 2-D convolution");
        for (int index = 2; index < kAxes; ++index) {
            const Axis& axis = axes[index];
            require(axis.cells == 3 && axis.stride == 1 && axis.dilation == 1,
                    "its window is not 3x3");
        }
    }

    [[nodiscard]] Index count() const { return layer.window.axes[0].results * rows * columns; }
    [[nodiscard]] Index depth() const { return layer.inputs; }

    [[nodiscard]] Place corner(Index square) const {
        return {{square / columns / rows, 0, square / columns % rows * kSide,
                 square % columns * kSide}};
    }

    void read(const Place& place, const float* zeros, float* points, Index apart) const {
        const Axis& height = layer.window.axes[2];
        const Axis& width = layer.window.axes[3];
        const Index first = layer.window.input_at(place);
        const Index inputs = layer.inputs;
        const float* cells[kPatch][kPatch];
        for (Index i = 0; i < kPatch; ++i) {
            const Index y = height.start(place.at[2]) + i;
            for (Index j = 0; j < kPatch; ++j) {
                const Index x = width.start(place.at[3]) + j;
                const bool inside = y >= 0 && y < height.size && x >= 0 && x < width.size;
                cells[i][j] = inside ? layer.input(first + (i * width.room) + j, group) : zeros;
            }
        }
        for_vectors(
            inputs, [&](Index at, Index lanes) __attribute__((always_inline)) {
                Floats half[kPatch][kPatch];
                UNROLLED for (int j = 0; j < kPatch; ++j) {
                    transform<kSide>([&](int i) { return load(cells[i][j] + at, lanes); },
                                     [&](int i, Floats value) { half[i][j] = value; });
                }
                float* to = points + at;
                UNROLLED for (int i = 0; i < kPatch; ++i) {
                    transform<kSide>([&](int j) { return half[i][j]; },
                                     [&](int /*j*/, Floats value) {
                                         store(to, value);
                                         to += apart;
                                     });
                }
            });
    }

    void write(const Place& place, Range outputs, const float* points, Index apart) const {
        const Index height = lesser(kSide, layer.window.axes[2].results - place.at[2]);
        const Index width = lesser(kSide, layer.window.axes[3].results - place.at[3]);
        const Index channels = layer.y.shape[kAxes];
        const Index row_stride = layer.window.axes[3].result_room * channels;
        const Index first = layer.result_at(layer.window.result_at(place), group);
        for_vectors(
            outputs.size(), [&](Index column, Index lanes) __attribute__((always_inline)) {
                const Index at = outputs.begin + column;
                const float* from = points + column;
                Floats half[kPatch][kSide];
                UNROLLED for (int i = 0; i < kPatch; ++i, from += kPatch * apart) {
                    transform_back<kSide>([&](int j) { return load(from + (j * apart)); },
                                          [&](int j, Floats value) { half[i][j] = value; });
                }
                const Floats bias =
                    layer.bias ? load(layer.bias + (group * layer.outputs) + at, lanes) : Floats{};
                float* y = floats_of(layer.y) + first + at;
                UNROLLED for (int j = 0; j < kSide; ++j) {
                    if (j == width) break;
                    transform_back<kSide>([&](int i) { return half[i][j]; },
                                          [&](int i, Floats value) {
                                              if (i < height)
                                                  store(y + (i * row_stride) + (j * channels),
                                                        value + bias, lanes);
                                          });
                }
            });
    }

    void finish(const Place& corner, Range outputs) const {
        Place place = corner;
        const Index bottom = lesser(place.at[2] + kSide, layer.window.axes[2].results);
        const Index width = lesser(kSide, layer.window.axes[3].results - place.at[3]);
        const Index together = outputs.size() == layer.y.shape[kAxes] ? width : 1;
        for (; place.at[2] < bottom; ++place.at[2]) {
            for (Index j = 0; j < width; j += together) {
                const Index first = layer.result_at(layer.window.result_at(place) + j, group);
                layer.epilogue.finish(first + outputs.begin, together * outputs.size());
            }
        }
    }
};

}  // namespace
}  // namespace onnx2jax
