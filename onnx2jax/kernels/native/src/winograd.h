// Convolution with fewer products, by Winograd's method.
//
// A `Form` divides a `group`'s results into `count()` pieces. It `read`s a piece's inputs as
// `kPoints` rows that lie `apart`, each `depth()` long. Each point has a matrix of its own, and a
// panel holds one after the other. From the rows' products, the form then `write`s the piece.
#pragma once

#include "layer.h"

namespace onnx2jax {
namespace {

constexpr Index kWinogradTiles = 6;

template <class Form>
void winograd_block(const Form& form, Range some_pieces, Range panels) {
    const Layer& layer = form.layer;
    const Index count = some_pieces.size();
    const Index depth = form.depth();
    const Index width = layer.width;
    // A cache line more keeps rows and points from competing for one set of the cache.
    const Index stride = rounded_up(depth, kLanes) + (depth % 256 == 0 ? 16 : 0);
    const Index inputs_apart = (count * stride) + 16;
    const Index sums_apart = (count * width) + 16;
    auto* zeros = scratch_of<float>(stride + (Form::kPoints * (inputs_apart + sums_apart)));
    float* inputs = zeros + stride;
    float* sums = inputs + (Form::kPoints * inputs_apart);
    for (Index at = 0; at < layer.inputs; at += kLanes) store(zeros + at, Floats{});
    Place corners[kWinogradTiles * kMostRows];
    for (Index i = 0; i < count; ++i) {
        corners[i] = form.corner(some_pieces.begin + i);
        form.read(corners[i], zeros, inputs + (i * stride), inputs_apart);
    }

    const Index tiles = pieces(count, tile_rows(width / kLanes));
    Range shares[kWinogradTiles];
    for (Index tile = 0; tile < tiles; ++tile) shares[tile] = share(count, tile, tiles);
    const Index step = lesser(pieces(width * 4, tiles), kLongestFetch);
    for (Index index = panels.begin; index < panels.end; ++index) {
        const Range outputs = layer.columns({index, index + 1});
        const Index columns = rounded_up(outputs.size(), kLanes);
        const Word* weights = layer.panel(form.group, index);
        for (Index point = 0; point < Form::kPoints; ++point, weights += depth * width) {
            const auto next = same_bits<std::uintptr_t>(weights + (depth * width));
            Panel panel{weights, width, 0, columns, false, nullptr, next, step};
            for (Index tile = 0; tile < tiles; ++tile, panel.ahead += step * depth) {
                const Range some = shares[tile];
                const float* from = inputs + (point * inputs_apart) + (some.begin * stride);
                float* to = sums + (point * sums_apart) + (some.begin * width);
                multiply<Floats>(matrix_rows(from, stride, depth, to, width, some.size()), panel);
            }
        }
        for (Index i = 0; i < count; ++i)
            form.write(corners[i], outputs, sums + (i * width), sums_apart);
    }
    for (Index i = 0; i < count; ++i) form.finish(corners[i], layer.columns(panels));
}

template <class Form>
void winograd(const Call& call) {
    require_counts(call, kResult + 1, kWindowIntegers);
    const Layer layer(call, Type::kFloat32);
    const Form form(layer);
    require(layer.window.cells() <= size_of(layer.w) &&
                layer.panel_rows == Form::kPoints * form.depth(),
            "its weights do not fit its input");
    if (layer.window.positions() == 0) return;
    // A block's inputs should stay in the second cache, yet it reads all the weights again.
    const Index tile = tile_rows(layer.width / kLanes);
    const Index per_tile = Form::kPoints * (form.depth() + layer.width) * tile;
    const Index tiles =
        within(Index{64} * 1024 / per_tile, form.depth() > 64 ? 3 : 2, kWinogradTiles);
    const Index count = form.count();
    const Index work = layer.groups * count * layer.panel_rows * pieces(layer.outputs, kLanes);
    const Index threads = lesser(task_count(call, work), call.pool.threads);
    const Index all_tiles = pieces(count, tile);
    Index blocks = pieces(all_tiles, tiles);
    if (blocks > 1) blocks = lesser(rounded_up(blocks, threads), all_tiles);
    // Tasks that split the panels each transform the inputs.
    const Index wanted = (blocks > 1 ? 2 : 1) * threads;
    const Index parts = lesser(pieces(wanted, blocks * layer.groups), layer.panels);
    const Index tasks = layer.groups * blocks * parts;
    in_shares(call, tasks, work / tasks, [&](Range some) {
        Form own = form;
        for (Index task = some.begin; task < some.end; ++task) {
            own.group = task / parts / blocks;
            const Range block = share(all_tiles, task / parts % blocks, blocks);
            winograd_block(own, {count * block.begin / all_tiles, count * block.end / all_tiles},
                           share(layer.panels, task % parts, parts));
        }
    });
}

}  // namespace
}  // namespace onnx2jax
