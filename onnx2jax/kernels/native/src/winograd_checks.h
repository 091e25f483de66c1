// Finding the results for which Winograd's method will not do.
//
// It mixes all inputs of a piece, so a result's error scales with the largest of those, and not
// with the largest in its own window. That is harmless for ordinary activations, and wrong next to
// a hole, a fill value or a NaN. Channels may differ in their units, so an input counts times its
// channel's gain, which winograd_filters.h finds.
#pragma once

#include "layer.h"

namespace onnx2jax {
namespace {

// How much larger a piece's inputs may be than those of one of its windows.
constexpr float kWidestSpread = 32;
// The transforms scale their inputs up, and must not overflow.
constexpr float kLargestInput = 1e30F;
// A sum below this may have lost terms that were flushed to zero.
constexpr float kNearlyZero = 1e-30F;

// Weighted sums of squares that clear most pieces while they are read anyway: of all inputs, and of
// a few cells, the anchors, of which each window holds at least one.
template <int kAnchors>
struct Energies {
    Floats total{};
    Floats anchors[kAnchors] = {};

    INLINE void add(Floats squares, Floats gain) { total += gain * gain * squares; }
    INLINE void add_to_anchor(int index, Floats x, Floats gain) {
        anchors[index] += gain * gain * (x * x);
    }

    // A NaN fails, and so do squares that overflow or vanish.
    [[nodiscard]] INLINE bool are_even() const {
        Floats least = anchors[0];
        UNROLLED for (int i = 1; i < kAnchors; ++i) least = at_most(least, anchors[i]);
        const float spare = sum_of_lanes((kWidestSpread * kWidestSpread * least) - total);
        return spare > kNearlyZero && spare < kInfinity;
    }
};

// The two anchors along an axis, for up to four windows of three cells or more.
constexpr Index anchor(int index, Index windows) {
    return greater(lesser(windows, 2), index * (windows - 1));
}

// The largest weighted magnitude in a result's window, or infinity if that holds a NaN or too
// large an input.
inline float largest_input(const Layer& layer, Index group, const float* gains,
                           const Place& place) {
    const Window& window = layer.window;
    const Range zs = window.cells_inside(place, 1);
    const Range ys = window.cells_inside(place, 2);
    const Range xs = window.cells_inside(place, 3);
    const Index corner = window.input_at(place);
    Ints peak{};  // magnitudes are in the order of their bits, with NaN last
    for (Index z = zs.begin; z < zs.end; ++z) {
        for (Index y = ys.begin; y < ys.end; ++y) {
            for (Index x = xs.begin; x < xs.end; ++x) {
                const float* cell = layer.input(corner + window.cell_at(z, y, x), group);
                for_vectors(layer.inputs, [&](Index at, Index lanes) {
                    const Floats size = magnitude(load(cell + at, lanes));
                    const auto bits = same_bits<Ints>(
                        size > kLargestInput ? all(kInfinity) : size * load(gains + at, lanes));
                    peak = bits > peak ? bits : peak;
                });
            }
        }
    }
    const auto peaks = same_bits<Floats>(peak);
    return largest_lane(is_nan(peaks) ? all(kInfinity) : peaks);
}

// Marks those of a piece's results that another window's inputs would spoil. `marks` has a place
// for each position of each group.
template <class Form>
void mark_spoiled(const Form& form, const Place& corner, bool* marks) {
    const Window& window = form.layer.window;
    Index positions[Form::kPoints];
    float peaks[Form::kPoints];
    Index count = 0;
    float peak = 0;
    form.for_results(corner, [&](const Place& place) {
        positions[count] = (form.group * window.positions()) + window.position(place);
        peaks[count] = largest_input(form.layer, form.group, form.gains, place);
        peak = peaks[count] > peak ? peaks[count] : peak;
        ++count;
    });
    for (Index i = 0; i < count; ++i) {
        marks[positions[i]] = peak > kLargestInput || peak > kWidestSpread * peaks[i];
    }
}

}  // namespace
}  // namespace onnx2jax
