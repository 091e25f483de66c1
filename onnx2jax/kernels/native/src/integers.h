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

// The lowest and the highest of some values and zero. The highest is NaN if any value is.
struct Bounds {
    float low = 0, high = 0;

    void include(float lowest, float highest) {
        low = lowest < low ? lowest : low;
        high = highest > high || __builtin_isnan(highest) ? highest : high;
    }

    // As DynamicQuantizeLinear makes it.
    [[nodiscard]] Grid grid() const {
        const float scale = high == low ? 1 : (high - low) / 255;
        return {scale, level(all(-low / scale), 0, 255)[0]};
    }
};

inline Bounds bounds_of(const float* x, Range some) {
    Floats low{};
    Floats high{};
    Ints has_nan{};
    for (Index at = some.begin; at < some.end; at += kLanes) {
        const Floats values = load(x + at, some.end - at);
        low = at_most(low, values);
        high = at_least(high, values);
        has_nan |= is_nan(values);
    }
    high = has_nan ? all(__builtin_nanf("")) : high;
    Bounds bounds;
    for (int lane = 0; lane < kLanes; ++lane) bounds.include(low[lane], high[lane]);
    return bounds;
}

// The grid that spans the values of each of the call's items.
inline void find_grids(const Call& call, const Tensor& x, Grid* grids) {
    const Index size = size_of(x) / call.items;
    if (call.items > 1) {
        return in_shares(call, call.items, pieces(size, kLanes), [&](Range items) {
            for (Index item = items.begin; item < items.end; ++item) {
                grids[item] = bounds_of(floats_of(x) + (item * size), {0, size}).grid();
            }
        });
    }
    constexpr Index kMostParts = 64;
    const Index parts = lesser(task_count(call, size / kLanes), kMostParts);
    Bounds found[kMostParts];
    in_parallel(call, parts, [&](Index part) {
        found[part] = bounds_of(floats_of(x), share(size, part, parts));
    });
    for (Index part = 1; part < parts; ++part) found[0].include(found[part].low, found[part].high);
    grids[0] = found[0].grid();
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
    // One for each run of `per_grid` results.
    const Grid* grids;
    Index per_grid;
    // For each position. Null unless the weights have zero points.
    const Word* input_sums;

    [[nodiscard]] static const float* bias() { return nullptr; }

    static INLINE void multiply_rows(const Rows& rows, const Panel& panel) {
        multiply<Ints>(rows, panel);
    }

    // These sums wrap around, as ONNX's do.
    void convert(const Rows& rows, Index panel) const {
        const Index width = layer.width;
        std::uint32_t row_sums[kMostRows];
        std::uint32_t zeros[kMostRows];
        float scales[kMostRows];
        for (Index i = 0; i < rows.count; ++i) {
            const auto first = rows.outputs[i] - static_cast<Word*>(layer.y.data);
            const Grid& grid = grids[first < per_grid ? 0 : first / per_grid];
            row_sums[i] = input_sums ? input_sums[first / layer.outputs] : 0;
            zeros[i] = grid.stored_zero();
            scales[i] = grid.scale;
        }
        const Word* extra = layer.panel(0, panel, layer.panel_rows - kRowsAfterCodes);
        const Range columns = layer.columns({panel, panel + 1});
        for_vectors(
            columns.size(), [&](Index at, Index lanes) __attribute__((always_inline)) {
                const Index column = columns.begin + at;
                const auto code_sums = load<Bits>(extra + at);
                const auto weight_zero = load<Bits>(extra + width + at);
                const Floats weight_scale = load(extra + (2 * width) + at);
                const Floats bias = layer.bias ? load(layer.bias + column, lanes) : Floats{};
                for (Index i = 0, count = rows.count; i < count; ++i) {
                    Word* y = rows.outputs[i] + column;
                    const Floats step = scales[i] * weight_scale;
                    const Bits sums =
                        load<Bits>(y, lanes) - (zeros[i] * code_sums) - (row_sums[i] * weight_zero);
                    store(y, unfused(to_floats(same_bits<Ints>(sums)) * step) + bias, lanes);
                }
            });
    }
};

// Its last integers are the bits of the input's scale, or 0 to measure it; the input's zero point;
// and whether the weights have zero points.
// A second result is room for the input's codes, and for a sum and a grid at each position.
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
    require(room.shape[0] == positions * (inputs + 3), "its room for codes has the wrong size");
    const Index scale = call.integers.items[kWindowIntegers];
    const Index zero = call.integers.items[kWindowIntegers + 1];
    require(zero >= 0 && zero <= 255, "its zero point is out of range");
    if (positions == 0) return;

    Word* codes = static_cast<Word*>(room.data);
    Word* sums = codes + (positions * inputs);
    auto* grids = static_cast<Grid*>(static_cast<void*>(sums + positions));
    const Index count = scale == 0 ? call.items : 1;
    // The margin holds one zero point.
    require(count == 1 || size_of(layer.y) == positions * layer.outputs, "its items have margins");
    if (scale == 0) {
        find_grids(call, layer.x, grids);
    } else {
        grids[0] = {same_bits<float>(static_cast<std::int32_t>(scale)), static_cast<float>(zero)};
    }
    const bool needs_sums = call.integers.items[kWindowIntegers + 2] != 0;
    require(!needs_sums || (cells == 1 && size_of(layer.y) == positions * layer.outputs),
            "its weights have zero points, but it is not dense");
    const auto encode = scale != 0 && grids[0].scale > 1e-30F ? quantize<true> : quantize<false>;
    in_shares(call, positions, 8 * pieces(layer.inputs, kLanes), [&](Range some) {
        const bool is_one_by_one = needs_sums || layer.inputs % kCodesPerWord != 0;
        const Index per_grid = positions / count;
        for (Index at = some.begin, end = 0; at < some.end; at = end) {
            const Index index = at / per_grid;
            end = is_one_by_one ? at + 1 : lesser(some.end, (index + 1) * per_grid);
            const float* values = floats_of(layer.x) + (at * layer.inputs);
            sums[at] =
                encode(values, (end - at) * layer.inputs, grids[index], codes + (at * inputs));
        }
    });

    Code fill[kCodesPerWord];
    for (Code& code : fill) code = static_cast<Code>(grids[0].stored_zero());
    const Patches patches(layer.window, codes, inputs, inputs, same_bits<std::int32_t>(fill));
    const IntegerWeights weights{
        {layer}, grids, size_of(layer.y) / count, needs_sums ? sums : nullptr};
    Product<IntegerWeights>(layer, patches, weights).run(call);
}

}  // namespace
}  // namespace onnx2jax
