// Layers with 8-bit weights: quantise the input, multiply exactly in int32, and scale the sums.
#pragma once

#include "product.h"

namespace onnx2jax {
namespace {

// A real value is `(code - zero) * scale`, for codes from 0 to 255.
struct Grid {
    float scale, zero;
};

// The grid that spans all of `x` and zero, as DynamicQuantizeLinear makes it.
inline Grid spanning_grid(const Call& call, const Tensor& x) {
    constexpr Index kMostParts = 64;
    const Index size = size_of(x);
    const Index parts = lesser(task_count(call, size / kLanes), kMostParts);
    Floats lows[kMostParts];
    Floats highs[kMostParts];
    in_parallel(call, parts, [&](Index part) {
        const Range some = share(size, part, parts);
        Floats low{};
        Floats high{};
        Ints has_nan{};
        for (Index at = some.begin; at < some.end; at += kLanes) {
            const Floats values = load(floats_of(x) + at, some.end - at);
            low = at_most(low, values);
            high = at_least(high, values);
            has_nan |= values != values;
        }
        lows[part] = low;
        highs[part] = has_nan ? all(__builtin_nanf("")) : high;
    });
    float low = 0;
    float high = 0;
    for (Index part = 0; part < parts; ++part) {
        for (int lane = 0; lane < kLanes; ++lane) {
            const float value = highs[part][lane];
            low = lows[part][lane] < low ? lows[part][lane] : low;
            high = value > high || value != value ? value : high;
        }
    }
    const float scale = high == low ? 1 : (high - low) / 255;
    return {scale, level(all(-low / scale), 0, 255)[0]};
}

// Writes the codes of `count` values, and returns the sum of `code - zero`.
INLINE std::int32_t quantize(const float* x, Index count, Grid grid, Word* words) {
    const auto lowest = static_cast<std::int32_t>(grid.zero) + kLowestCode;
    auto* codes = same_bits<Code*>(words);
    Ints sums{};
    for (Index at = 0; at < count; at += kLanes) {
        const Floats levels =
            level(load(x + at, count - at) / grid.scale, -grid.zero, 255 - grid.zero);
        const Ints centred = __builtin_convertvector(levels, Ints);
        const Codes narrow = __builtin_convertvector(centred + lowest, Codes);
        if (count - at >= kLanes) {
            sums += centred;
            store(codes + at, narrow);
        } else {
            sums += centred & first_lanes(count - at);
            __builtin_memcpy(codes + at, &narrow,
                             rounded_up(count - at, kCodesPerWord) * sizeof(Code));
        }
    }
    return sum_of_lanes(sums);
}

// After its codes, a panel has a row of their sums, one of zero points and one of scales.
constexpr Index kRowsAfterCodes = 3;

struct IntegerWeights : FloatWeights {
    using Vector = Ints;
    Grid grid;
    // For each position. Null unless the layer is dense: no other has zero points in its weights.
    const Word* input_sums;

    [[nodiscard]] static const float* bias() { return nullptr; }

    void convert(Index first, Index group, Range panels) const {
        // These sums wrap around, as ONNX's do.
        const auto zero =
            static_cast<std::uint32_t>(static_cast<std::int32_t>(grid.zero) + kLowestCode);
        const auto input_sum =
            static_cast<std::uint32_t>(input_sums ? input_sums[first / layer.outputs] : 0);
        const Index width = layer.width;
        const float scale = grid.scale;
        float* y = floats_of(layer.y) + first;
        const float* bias = layer.bias ? layer.bias + (group * layer.outputs) : nullptr;
        for (Index index = panels.begin; index < panels.end; ++index) {
            const Word* extra = layer.panel(group, index, layer.panel_rows - kRowsAfterCodes);
            const Range columns = layer.columns({index, index + 1});
            for (Index at = columns.begin; at < columns.end; at += kLanes, extra += kLanes) {
                const Index lanes = columns.end - at;
                const Bits sums = load<Bits>(y + at, lanes) - (zero * load<Bits>(extra)) -
                                  (input_sum * load<Bits>(extra + width));
                const Floats step = scale * load(extra + (2 * width));
                const Floats real = unfused(to_floats(same_bits<Ints>(sums)) * step);
                store(y + at, bias ? real + load(bias + at, lanes) : real, lanes);
            }
        }
    }
};

// Its last two integers are the bits of the input's scale, or 0 to measure it, and its zero point.
// A second result is room for the input's codes, and for a sum at each position.
inline void integer_convolution(const Call& call) {
    require_counts(call, kResult + 2, kWindowIntegers + 2);
    const Layer layer(call, Type::kInt32);
    const Index cells = layer.window.cells();
    const Index inputs = pieces(layer.inputs, kCodesPerWord);
    const Index depth = layer.panel_rows - kRowsAfterCodes;
    require(depth % cells == 0 && depth / cells == inputs, "its weights do not fit its input");
    require(layer.groups == 1, "it has groups");
    const Index positions = size_of(layer.x) / layer.inputs;
    const Tensor& room = tensor(call, kResult + 1, Type::kInt32, 1);
    require(room.shape[0] == positions * (inputs + 1), "its room for codes has the wrong size");
    const Index scale = call.integers.items[kWindowIntegers];
    const Index zero = call.integers.items[kWindowIntegers + 1];
    require(zero >= 0 && zero <= 255, "its zero point is out of range");

    const Grid given{same_bits<float>(static_cast<std::int32_t>(scale)), static_cast<float>(zero)};
    const Grid grid = scale == 0 ? spanning_grid(call, layer.x) : given;
    Word* codes = static_cast<Word*>(room.data);
    Word* sums = codes + (positions * inputs);
    in_shares(call, positions, 8 * pieces(layer.inputs, kLanes), [&](Range some) {
        for (Index at = some.begin; at < some.end; ++at) {
            const float* values = floats_of(layer.x) + (at * layer.inputs);
            sums[at] = quantize(values, layer.inputs, grid, codes + (at * inputs));
        }
    });

    Code fill[kCodesPerWord];
    for (Code& code : fill)
        code = static_cast<Code>(static_cast<std::int32_t>(grid.zero) + kLowestCode);
    const Patches patches(layer.window, codes, inputs, inputs, same_bits<std::int32_t>(fill));
    const bool is_dense = cells == 1 && size_of(layer.y) == positions * layer.outputs;
    const IntegerWeights weights{{layer}, grid, is_dense ? sums : nullptr};
    Product<IntegerWeights>(layer, patches, weights).run(call);
}

}  // namespace
}  // namespace onnx2jax
