// Layers with 8-bit weights: quantise the input, multiply exactly in int32, and scale the sums.
#pragma once

#include "product.h"

namespace onnx2jax {
namespace {

// A real value is `(code - zero) * scale`, for codes from 0 to 255.
struct Grid {
    float scale, zero;

    [[nodiscard]] std::int32_t stored_zero() const {
        return static_cast<std::int32_t>(zero) + kLowestCode;
    }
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
            has_nan |= is_nan(values);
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
            high = value > high || __builtin_isnan(value) ? value : high;
        }
    }
    const float scale = high == low ? 1 : (high - low) / 255;
    return {scale, level(all(-low / scale), 0, 255)[0]};
}

// Writes the codes of `count` values, and returns the sum of `code - zero`. Values that are already
// on the grid need no exact division.
template <bool kOnGrid>
std::int32_t quantize(const float* x, Index count, Grid grid, Word* words) {
    const std::int32_t zero = grid.stored_zero();
    const float inverse = 1 / grid.scale;
    auto* codes = same_bits<Code*>(words);
    Bits sums{};
    for_vectors(
        count, [&](Index at, Index lanes) __attribute__((always_inline)) {
            const Floats values = load(x + at, lanes);
            const Floats ratios = kOnGrid ? values * inverse : values / grid.scale;
            const Ints centred =
                __builtin_convertvector(level(ratios, -grid.zero, 255 - grid.zero), Ints);
            const Codes narrow = __builtin_convertvector(centred + zero, Codes);
            sums += same_bits<Bits>(lanes == kLanes ? centred : centred & first_lanes(lanes));
            __builtin_memcpy(codes + at, &narrow, rounded_up(lanes, kCodesPerWord) * sizeof(Code));
        });
    return static_cast<std::int32_t>(sum_of_lanes(sums));
}

// After its codes, a panel has a row of their sums, one of zero points and one of scales.
constexpr Index kRowsAfterCodes = 3;

struct IntegerWeights : FloatWeights {
    Grid grid;
    // For each position. Null unless the weights have zero points.
    const Word* input_sums;

    [[nodiscard]] static const float* bias() { return nullptr; }

    static INLINE void multiply_rows(const Rows& rows, const Panel& panel) {
        multiply<Ints>(rows, panel);
    }

    // These sums wrap around, as ONNX's do.
    void convert(const Rows& rows, Index panel) const {
        const Index width = layer.width;
        const auto zero = static_cast<std::uint32_t>(grid.stored_zero());
        std::uint32_t row_sums[kMostRows] = {};
        for (Index i = 0; i < rows.count && input_sums; ++i) {
            const auto first = rows.outputs[i] - static_cast<Word*>(layer.y.data);
            row_sums[i] = input_sums[first / layer.outputs];
        }
        const Word* extra = layer.panel(0, panel, layer.panel_rows - kRowsAfterCodes);
        const Range columns = layer.columns({panel, panel + 1});
        for_vectors(
            columns.size(), [&](Index at, Index lanes) __attribute__((always_inline)) {
                const Index column = columns.begin + at;
                const Bits offset = zero * load<Bits>(extra + at);
                const auto weight_zero = load<Bits>(extra + width + at);
                const Floats step = grid.scale * load(extra + (2 * width) + at);
                const Floats bias = layer.bias ? load(layer.bias + column, lanes) : Floats{};
                for (Index i = 0, count = rows.count; i < count; ++i) {
                    Word* y = rows.outputs[i] + column;
                    const Bits sums = load<Bits>(y, lanes) - offset - (row_sums[i] * weight_zero);
                    store(y, unfused(to_floats(same_bits<Ints>(sums)) * step) + bias, lanes);
                }
            });
    }
};

// Its last integers are the bits of the input's scale, or 0 to measure it; the input's zero point;
// and whether the weights have zero points.
// A second result is room for the input's codes, and for a sum at each position.
inline void integer_convolution(const Call& call) {
    require_counts(call, kResult + 2, kWindowIntegers + 3);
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
    const bool needs_sums = call.integers.items[kWindowIntegers + 2] != 0;
    require(!needs_sums || (cells == 1 && size_of(layer.y) == positions * layer.outputs),
            "its weights have zero points, but it is not dense");
    const auto encode = scale != 0 && grid.scale > 1e-30F ? quantize<true> : quantize<false>;
    in_shares(call, positions, 8 * pieces(layer.inputs, kLanes), [&](Range some) {
        const Index each = needs_sums || layer.inputs % kCodesPerWord != 0 ? 1 : some.size();
        for (Index at = some.begin; at < some.end; at += each) {
            const float* values = floats_of(layer.x) + (at * layer.inputs);
            sums[at] = encode(values, each * layer.inputs, grid, codes + (at * inputs));
        }
    });

    Code fill[kCodesPerWord];
    for (Code& code : fill) code = static_cast<Code>(grid.stored_zero());
    const Patches patches(layer.window, codes, inputs, inputs, same_bits<std::int32_t>(fill));
    const IntegerWeights weights{{layer}, grid, needs_sums ? sums : nullptr};
    Product<IntegerWeights>(layer, patches, weights).run(call);
}

}  // namespace
}  // namespace onnx2jax
