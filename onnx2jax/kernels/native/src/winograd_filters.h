// What a layer's weights tell about Winograd's method: how much each input channel counts, and
// whether there is a filter for which the method will not do at all.
//
// The checks of the inputs assume that each filter reads all of its window. Nor does the method
// keep whole numbers whole.
#pragma once

#include "winograd_checks.h"

namespace onnx2jax {
namespace {

// Sums of the magnitudes of one group's taps, as packing.py stores them.
struct Summary {
    // For each input.
    const float* gains;
    // For each filter: its own sum, and the gains of the inputs for which it has only zeros.
    const float *totals, *unread;

    Summary(const Layer& layer, const float* sums)
        : gains(sums), totals(gains + layer.inputs), unread(totals + layer.outputs) {}

    static Index size(const Layer& layer) { return layer.inputs + (2 * layer.outputs); }
};

// Writes the `Summary` of a group's filters, which are in the file's layout.
inline void summarize(const Layer& layer, const float* filters, float* gains) {
    const Index cells = layer.window.cells();
    const Index depth = layer.inputs * cells;
    float* totals = gains + layer.inputs;
    float* unread = totals + layer.outputs;
    auto* by_tap = scratch_of<float>(rounded_up(depth, kLanes));
    for (Index at = 0; at < depth; at += kLanes) store(by_tap + at, Floats{});
    for (Index output = 0; output < layer.outputs; ++output) {
        Floats total{};
        Ints is_zero{};
        for_vectors(depth, [&](Index at, Index lanes) {
            const Floats size = magnitude(load(filters + (output * depth) + at, lanes));
            store(by_tap + at, load(by_tap + at) + size);
            total += size;
            is_zero |= (size == 0) & first_lanes(lanes);
        });
        totals[output] = sum_of_lanes(total);
        unread[output] = any(is_zero) ? 1 : 0;  // so far, whether it is worth a closer look
    }
    const auto of_input = [=](const float* taps, Index input) {
        float sum = 0;
        for (Index cell = 0; cell < cells; ++cell)
            sum += __builtin_fabsf(taps[(input * cells) + cell]);
        return sum;
    };
    for (Index input = 0; input < layer.inputs; ++input) gains[input] = of_input(by_tap, input);
    for (Index output = 0; output < layer.outputs; ++output) {
        if (unread[output] == 0) continue;
        unread[output] = 0;
        for (Index input = 0; input < layer.inputs; ++input) {
            if (of_input(filters + (output * depth), input) == 0) unread[output] += gains[input];
        }
    }
}

// Whether one of a vector of filters has only zeros for some cell, as a masked kernel has.
// `taps(input, cell)` has a lane for each filter.
template <class Taps>
bool skips_a_cell(Ints is_live, Index inputs, Index cells, const Taps& taps) {
    for (Index cell = 0; cell < cells; ++cell) {
        Ints skips = is_live;
        for (Index input = 0; any(skips); ++input) {
            if (input == inputs) return true;
            skips &= taps(input, cell) == 0;
        }
    }
    return false;
}

// Where `x`, which is not negative, is further from a whole number than `slack` times itself.
INLINE Ints has_fraction(Floats x, float slack) {
    constexpr float kFirstWithoutFraction = 1 << 23;
    const Floats size = x < kFirstWithoutFraction ? x : Floats{};
    return magnitude(size - to_floats(__builtin_convertvector(size + 0.5F, Ints))) > slack * size;
}

// Whether one of them looks made by hand, as those for counting, eroding or smoothing a mask are.
// Their users compare the sums. For nearly every input, such a filter's taps lie on a binary grid,
// or are small whole numbers times one factor. Trained filters show within a few inputs.
template <class Taps>
bool is_handmade(Ints is_live, Index inputs, Index cells, const Taps& taps) {
    constexpr float kMultiple = 5040;  // of each number up to 10
    constexpr float kRounding = 4e-7F;
    constexpr std::uint32_t kExponent = 0x7f800000U;
    const auto enough = static_cast<std::int32_t>(lesser(inputs, 3));
    Ints irregular_inputs{};
    for (Index input = 0; input < inputs; ++input) {
        Floats most{};
        Floats least = all(kInfinity);
        for (Index cell = 0; cell < cells; ++cell) {
            const Floats size = magnitude(taps(input, cell));
            most = at_least(most, size);
            least = size > 0 ? at_most(least, size) : least;
        }
        const auto power_of_two = same_bits<Floats>(same_bits<Bits>(most) & kExponent);
        const Floats per_step = 256 / at_most(power_of_two, all(1.0F));
        const Floats per_part = kMultiple / least;
        Ints is_off_grid{};
        Ints has_odd_ratio{};
        for (Index cell = 0; cell < cells; ++cell) {
            const Floats size = magnitude(taps(input, cell));
            is_off_grid |= has_fraction(size * per_step, 0);
            has_odd_ratio |= has_fraction(size * per_part, kRounding);
        }
        irregular_inputs -= is_off_grid & has_odd_ratio;
        if (!any(is_live & (irregular_inputs < enough))) return false;
    }
    return true;
}

// Whether the method suits all of a group's filters. It also writes the gains, as shares of the
// largest. `taps(output, input, cell)` is for a vector of filters, from this output's on.
template <class Taps>
bool suits_filters(const Layer& layer, const Summary& summary, const Taps& taps, float* gains) {
    Floats largest = all(kNearlyZero);
    for_vectors(layer.inputs, [&](Index at, Index lanes) {
        largest = at_least(largest, load(summary.gains + at, lanes));
    });
    const float scale = 1 / largest_lane(largest);
    for_vectors(layer.inputs, [&](Index at, Index lanes) {
        store(gains + at, load(summary.gains + at, lanes) * scale, lanes);
    });
    const Index cells = layer.window.cells();
    for (Index output = 0; output < layer.outputs; output += kLanes) {
        const Floats totals = load(summary.totals + output, layer.outputs - output);
        const Floats unread = load(summary.unread + output, layer.outputs - output);
        // Where a nearly pruned filter meets a nearly pruned input, zeros come from underflow.
        const bool skips_an_input = any(unread * scale * totals > kNearlyZero);
        const Ints is_live = totals > kNearlyZero;
        const auto own = [&](Index input, Index cell) { return taps(output, input, cell); };
        if (skips_an_input || skips_a_cell(is_live, layer.inputs, cells, own) ||
            is_handmade(is_live, layer.inputs, cells, own)) {
            return false;
        }
    }
    return true;
}

}  // namespace
}  // namespace onnx2jax
