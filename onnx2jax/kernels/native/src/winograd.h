// 3x3 convolutions with fewer products: Winograd's F(4x4, 3x3) and F(2x2, 3x3).
//
// A square of results comes from a patch that is two wider. Each point of the transformed patch has
// a matrix of its own, and a panel holds one after the other.
#pragma once

#include "product.h"

namespace onnx2jax {
namespace {

template <int kSide>
struct Winograd {
    static constexpr Index kPatch = kSide + 2;
    static constexpr Index kPoints = kPatch * kPatch;
    // The larger squares evaluate at zero, infinity, and plus and minus these. The usual 1 and 2
    // give four times the error.
    static constexpr float kNear = 0.75F;
    static constexpr float kFar = 1.5F;
    const Layer& layer;
    Index rows, columns;  // of squares

    explicit Winograd(const Layer& given)
        : layer(given),
          rows(pieces(given.window.axes[2].results, kSide)),
          columns(pieces(given.window.axes[3].results, kSide)) {}

    template <class Read, class Write>
    static INLINE void transform(const Read& read, const Write& write) {
        Floats d[kPatch];
        UNROLLED for (int i = 0; i < kPatch; ++i) d[i] = read(i);
        if constexpr (kSide == 2) {
            write(0, d[2] - d[0]);
            write(1, d[1] + d[2]);
            write(2, d[2] - d[1]);
            write(3, d[3] - d[1]);
        } else {
            constexpr float kNear2 = kNear * kNear;
            constexpr float kFar2 = kFar * kFar;
            const Floats near_even = d[4] - (kFar2 * d[2]);
            const Floats near_odd = d[3] - (kFar2 * d[1]);
            const Floats far_even = d[4] - (kNear2 * d[2]);
            const Floats far_odd = d[3] - (kNear2 * d[1]);
            write(0, near_even - (kNear2 * (d[2] - (kFar2 * d[0]))));
            write(1, near_even + (kNear * near_odd));
            write(2, near_even - (kNear * near_odd));
            write(3, far_even + (kFar * far_odd));
            write(4, far_even - (kFar * far_odd));
            write(5, (d[5] - (kFar2 * d[3])) - (kNear2 * near_odd));
        }
    }

    template <class Read, class Write>
    static INLINE void transform_back(const Read& read, const Write& write) {
        Floats m[kPatch];
        UNROLLED for (int i = 0; i < kPatch; ++i) m[i] = read(i);
        const Floats even = m[1] + m[2];
        const Floats odd = m[1] - m[2];
        if constexpr (kSide == 2) {
            write(0, m[0] + even);
            write(1, odd + m[3]);
        } else {
            const Floats far_even = m[3] + m[4];
            const Floats far_odd = m[3] - m[4];
            write(0, m[0] + even + far_even);
            write(1, (kNear * odd) + (kFar * far_odd));
            write(2, (kNear * kNear * even) + (kFar * kFar * far_even));
            write(3, (kNear * kNear * kNear * odd) + ((kFar * kFar * kFar * far_odd) + m[5]));
        }
    }

    [[nodiscard]] Place corner(Index square) const {
        return {{square / columns / rows, 0, square / columns % rows * kSide,
                 square % columns * kSide}};
    }

    // Writes the inputs of each point, `apart` from those of the point before.
    void read_patch(Index square, const float* zeros, float* points, Index apart) const {
        const Place place = corner(square);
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
                cells[i][j] =
                    inside ? floats_of(layer.x) + ((first + (i * width.room) + j) * inputs) : zeros;
            }
        }
        const auto some = [&](Index at, Index lanes) __attribute__((always_inline)) {
            Floats half[kPatch][kPatch];
            UNROLLED for (int j = 0; j < kPatch; ++j) {
                transform([&](int i) { return load(cells[i][j] + at, lanes); },
                          [&](int i, Floats value) { half[i][j] = value; });
            }
            float* to = points + at;
            UNROLLED for (int i = 0; i < kPatch; ++i) {
                transform([&](int j) { return half[i][j]; },
                          [&](int /*j*/, Floats value) {
                              store(to, value);
                              to += apart;
                          });
            }
        };
        Index at = 0;
        for (; at + kLanes <= inputs; at += kLanes) some(at, kLanes);
        if (at < inputs) some(at, inputs - at);
    }

    // `points` holds the sums for these outputs.
    void write_square(Index square, Range outputs, const float* points, Index apart) const {
        const Place place = corner(square);
        const Index height = lesser(kSide, layer.window.axes[2].results - place.at[2]);
        const Index width = lesser(kSide, layer.window.axes[3].results - place.at[3]);
        const Index channels = layer.outputs;
        const Index row_stride = layer.window.axes[3].result_room * channels;
        const Index first = layer.window.result_at(place) * channels;
        const auto some = [&](Index at, Index lanes) __attribute__((always_inline)) {
            const float* from = points + (at - outputs.begin);
            Floats half[kPatch][kSide];
            UNROLLED for (int i = 0; i < kPatch; ++i, from += kPatch * apart) {
                transform_back([&](int j) { return load(from + (j * apart)); },
                               [&](int j, Floats value) { half[i][j] = value; });
            }
            const Floats bias = layer.bias ? load(layer.bias + at, lanes) : Floats{};
            float* y = floats_of(layer.y) + first + at;
            UNROLLED for (int j = 0; j < kSide; ++j) {
                if (j == width) break;
                transform_back([&](int i) { return half[i][j]; },
                               [&](int i, Floats value) {
                                   if (i < height)
                                       store(y + (i * row_stride) + (j * channels), value + bias,
                                             lanes);
                               });
            }
        };
        Index at = outputs.begin;
        for (; at + kLanes <= outputs.end; at += kLanes) some(at, kLanes);
        if (at < outputs.end) some(at, outputs.end - at);
    }

    void finish_square(Index square, Range outputs) const {
        Place place = corner(square);
        const Index bottom = lesser(place.at[2] + kSide, layer.window.axes[2].results);
        const Index width = lesser(kSide, layer.window.axes[3].results - place.at[3]);
        const Index together = outputs.size() == layer.outputs ? width : 1;
        for (; place.at[2] < bottom; ++place.at[2]) {
            for (Index j = 0; j < width; j += together) {
                const Index first = (layer.window.result_at(place) + j) * layer.outputs;
                layer.epilogue.finish(first + outputs.begin, together * outputs.size());
            }
        }
    }

    void run_block(Range squares, Range panels) const {
        constexpr Index kMostTiles = 16;
        const Index count = squares.size();
        const Index depth = rounded_up(layer.inputs, kLanes);
        const Index width = layer.width;
        // A cache line more keeps the points from competing for one set of the cache.
        const Index inputs_apart = (count * depth) + 16;
        const Index sums_apart = (count * width) + 16;
        auto* zeros = scratch_of<float>(depth + (kPoints * (inputs_apart + sums_apart)));
        float* inputs = zeros + depth;
        float* sums = inputs + (kPoints * inputs_apart);
        for (Index at = 0; at < depth; at += kLanes) store(zeros + at, Floats{});
        for (Index i = 0; i < count; ++i)
            read_patch(squares.begin + i, zeros, inputs + (i * depth), inputs_apart);

        const Index tiles = pieces(count, tile_rows(width / kLanes));
        Range shares[kMostTiles];
        for (Index tile = 0; tile < tiles; ++tile) shares[tile] = share(count, tile, tiles);
        const Index step = lesser(pieces(width * 4, tiles), kLongestFetch);
        const Index matrix = layer.inputs * width;
        for (Index index = panels.begin; index < panels.end; ++index) {
            const Range outputs = layer.columns({index, index + 1});
            const Word* weights = layer.panel(0, index);
            for (Index point = 0; point < kPoints; ++point, weights += matrix) {
                const auto next = same_bits<std::uintptr_t>(weights + matrix);
                Panel panel{weights, width,   0,    rounded_up(outputs.size(), kLanes),
                            false,   nullptr, next, step};
                for (Index tile = 0; tile < tiles; ++tile, panel.ahead += step * layer.inputs) {
                    const Range some = shares[tile];
                    const float* from = inputs + (point * inputs_apart) + (some.begin * depth);
                    float* to = sums + (point * sums_apart) + (some.begin * width);
                    multiply<Floats>(matrix_rows(from, depth, layer.inputs, to, width, some.size()),
                                     panel);
                }
            }
            for (Index i = 0; i < count; ++i)
                write_square(squares.begin + i, outputs, sums + (i * width), sums_apart);
        }
        for (Index i = squares.begin; i < squares.end; ++i) finish_square(i, layer.columns(panels));
    }

    void run(const Call& call) const {
        require(layer.panel_rows == kPoints * layer.inputs, "its weights do not fit its input");
        if (layer.window.positions() == 0) return;
        const Index squares = layer.window.axes[0].results * rows * columns;
        // A block's inputs should stay in the second cache, yet it reads all the weights again.
        const Index tile = tile_rows(layer.width / kLanes);
        const Index fitting = Index{40} * 1024 / (kPoints * (layer.inputs + layer.width) * tile);
        const Index each = tile * within(fitting, layer.inputs > 64 ? 3 : 2, 4);
        const Index blocks = pieces(squares, each);
        const Index vectors = pieces(layer.outputs, kLanes);
        const Index tasks = task_count(call, squares * kPoints * layer.inputs * vectors);
        // Tasks that split the panels each transform the inputs.
        const Index wanted = lesser(tasks, Index{blocks > 1 ? 2 : 1} * call.pool.threads);
        const Index parts = lesser(pieces(wanted, blocks), layer.panels);
        in_parallel(call, blocks * parts, [&](Index task) {
            run_block(share(squares, task / parts, blocks),
                      share(layer.panels, task % parts, parts));
        });
    }
};

// Its last integer is the side of a square.
inline void winograd_convolution(const Call& call) {
    require_counts(call, kResult + 1, kWindowIntegers + 1);
    const Layer layer(call, Type::kFloat32);
    const Axis* axes = layer.window.axes;
    const bool is_flat = axes[1].room == 1 && axes[1].result_room == 1 && axes[1].before == 0;
    require(layer.groups == 1 && is_flat && axes[1].cells == 1, "it is no plain 2-D convolution");
    for (int index = 2; index < kAxes; ++index) {
        const Axis& axis = axes[index];
        require(axis.cells == 3 && axis.stride == 1 && axis.dilation == 1, "its window is not 3x3");
    }
    const Index side = call.integers.items[kWindowIntegers];
    require(side == 2 || side == 4, "its squares are neither 2 wide nor 4");
    side == 2 ? Winograd<2>(layer).run(call) : Winograd<4>(layer).run(call);
}

}  // namespace
}  // namespace onnx2jax
