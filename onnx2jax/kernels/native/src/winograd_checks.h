// Finding the results for which Winograd's method will not do.
//
// It mixes all inputs of a piece, so a result's error scales with the largest of those, and not
// with the largest in its own window. That is harmless for ordinary activations, and wrong next to
// a hole, a fill value or a NaN. Nor does it keep whole numbers whole.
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

// Sums of squares that clear most pieces while they are read anyway: of all inputs, and of a few
// cells, the anchors, of which each window holds at least one.
template <int kAnchors>
struct Energies {
    Floats total{};
    Floats anchors[kAnchors] = {};

    INLINE void add_to_anchor(int index, Floats x) { anchors[index] += x * x; }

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

// The largest magnitude in a result's window, or infinity if that holds a NaN.
inline float largest_input(const Layer& layer, Index group, const Place& place) {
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
                    const auto bits = same_bits<Ints>(magnitude(load(cell + at, lanes)));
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
        peaks[count] = largest_input(form.layer, form.group, place);
        peak = peaks[count] > peak ? peaks[count] : peak;
        ++count;
    });
    for (Index i = 0; i < count; ++i) {
        marks[positions[i]] = peak > kLargestInput || peak > kWidestSpread * peaks[i];
    }
}

// Whether one of a vector of filters looks made by hand, as those for counting, eroding or
// smoothing a mask are. Their users compare the sums. For nearly every input, such a filter's taps
// are multiples of 1/256, or all of one magnitude where they are not zero.
//
// `taps(input, cell)` has a lane for each filter, and `totals` the sum of its taps' magnitudes.
// Trained filters show within a few inputs, and pruned ones by their totals.
template <class Taps>
bool has_handmade_filter(Floats totals, Index inputs, Index cells, const Taps& taps) {
    constexpr float kFirstWithoutFraction = 1 << 23;
    const auto enough = static_cast<std::int32_t>(lesser(inputs, 3));
    Ints irregular_inputs{};
    for (Index input = 0; input < inputs; ++input) {
        Floats most{};
        Floats least = all(kInfinity);
        Ints has_fraction{};
        for (Index cell = 0; cell < cells; ++cell) {
            const Floats size = magnitude(taps(input, cell));
            const Floats steps = at_most(all(kFirstWithoutFraction), size * 256);
            has_fraction |= to_floats(__builtin_convertvector(steps, Ints)) != steps;
            most = at_least(most, size);
            least = size > 0 ? at_most(least, size) : least;
        }
        irregular_inputs -= has_fraction & (least < most);
        if (!any((totals > kNearlyZero) & (irregular_inputs < enough))) return false;
    }
    return true;
}

}  // namespace
}  // namespace onnx2jax
