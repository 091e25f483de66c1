// The gradient of a max pool: each result's cotangent goes to the first maximum of its window.
#pragma once

#include "window.h"

namespace onnx2jax {
namespace {

// Calls `visit(position)` for each of a window's cells that falls on data, in row-major order.
template <class Visit>
INLINE void for_cells(const Window& window, const Place& place, const Visit& visit) {
    const Index corner = window.input_at(place);
    const Range zs = window.cells_inside(place, 1);
    const Range ys = window.cells_inside(place, 2);
    const Range xs = window.cells_inside(place, 3);
    for (Index z = zs.begin; z < zs.end; ++z) {
        for (Index y = ys.begin; y < ys.end; ++y) {
            for (Index x = xs.begin; x < xs.end; ++x) visit(corner + window.cell_at(z, y, x));
        }
    }
}

// Its operands are the pool's input, the cotangents, and no true sizes. NaN is the greatest value.
inline void max_pool_gradient(const Call& call) {
    require_counts(call, 4, kWindowIntegers);
    const Tensor& x = tensor(call, 0, Type::kFloat32, kAxes + 1);
    const Tensor& cotangents = tensor(call, 1, Type::kFloat32, kAxes + 1);
    const Tensor& gradient = tensor(call, 3, Type::kFloat32, kAxes + 1);
    const Window window(call, x, cotangents, 2);
    const Index channels = x.shape[kAxes];
    bool fits = cotangents.shape[kAxes] == channels;
    for (int axis = 0; axis <= kAxes; ++axis) fits = fits && gradient.shape[axis] == x.shape[axis];
    require(fits, "the shapes of its operands do not fit");
    if (size_of(x) == 0) return;
    // Windows overlap, so tasks split the images and the channels, at lines of the cache.
    constexpr Index kWidth = 32;
    const Index strips = pieces(channels, kWidth);
    const Index inputs = size_of(x) / x.shape[0] / channels;
    const Index results = window.positions() / x.shape[0];
    in_shares(call, x.shape[0] * strips, 8 * results * window.cells(), [&](Range tasks) {
        for (Index task = tasks.begin; task < tasks.end; ++task) {
            const Index image = task / strips;
            const Index first = task % strips * kWidth;
            const Index width = lesser(kWidth, channels - first);
            const float* from = floats_of(x) + first;
            float* to = floats_of(gradient) + first;
            for (Index at = image * inputs; at < (image + 1) * inputs; ++at) {
                for_vectors(width, [=](Index i, Index lanes) {
                    store(to + (at * channels) + i, Floats{}, lanes);
                });
            }
            Place place{{image, 0, 0, 0}};
            for (Index count = 0; count < results; ++count, window.advance(place)) {
                const float* given =
                    floats_of(cotangents) + (window.result_at(place) * channels) + first;
                for_vectors(
                    width, [&](Index i, Index lanes) __attribute__((always_inline)) {
                        Floats peak = all(-kInfinity);
                        for_cells(window, place, [&](Index at) {
                            peak = larger(peak, load(from + (at * channels) + i, lanes));
                        });
                        Floats left = load(given + i, lanes);
                        for_cells(window, place, [&](Index at) {
                            const Floats values = load(from + (at * channels) + i, lanes);
                            const Ints wins = (values == peak) | is_nan(values);
                            float* sums = to + (at * channels) + i;
                            store(sums, load(sums, lanes) + (wins ? left : Floats{}), lanes);
                            left = wins ? Floats{} : left;
                        });
                    });
            }
        }
    });
}

}  // namespace
}  // namespace onnx2jax
