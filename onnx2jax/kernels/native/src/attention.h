// `softmax(where(kept, query key^T * scale, fill) + bias) value`, for a few queries at a time.
#pragma once

#include "activations.h"
#include "tile.h"
#include "transpose.h"

namespace onnx2jax {
namespace {

// A tensor of four axes, as (batch, heads, positions, features). Axes of size 1 broadcast.
template <class Item>
struct Heads {
    Item* data;
    Index shape[4], strides[4];

    // If it is `interleaved`, the tensor has its positions before its heads.
    Heads(const Tensor& tensor, bool interleaved)
        : data(size_of(tensor) > 0 ? static_cast<Item*>(tensor.data) : nullptr),
          shape(),
          strides() {
        Index stride = 1;
        for (int axis = 3; axis >= 0; stride *= tensor.shape[axis--]) {
            const int ours = interleaved && (axis == 1 || axis == 2) ? 3 - axis : axis;
            shape[ours] = tensor.shape[axis];
            strides[ours] = shape[ours] == 1 ? 0 : stride;
        }
    }

    [[nodiscard]] Item* row(Index batch, Index head, Index position) const {
        return data + (batch * strides[0]) + (head * strides[1]) + (position * strides[2]);
    }
};

class Attention {
public:
    // Its integers say whether keys and values are interleaved, as queries and results always are,
    // and whether a query that sees no key gives zeros. `factors` are the scale and the fill.
    enum Operand : std::uint8_t {
        kQuery,
        kKey,
        kValue,
        kFactors,
        kKept,
        kAdded,
        kTrueSizes,
        kOutput
    };

    explicit Attention(const Call& call)
        : query_(tensor(call, kQuery, Type::kFloat32, 4), true),
          key_(tensor(call, kKey, Type::kFloat32, 4), call.integers.items[0] != 0),
          value_(tensor(call, kValue, Type::kFloat32, 4), call.integers.items[0] != 0),
          bias_(tensor(call, kAdded, Type::kFloat32, 4), false),
          output_(tensor(call, kOutput, Type::kFloat32, 4), true),
          kept_(tensor(call, kKept, Type::kBool, 4), false),
          factors_(optional<float>(call, kFactors, Type::kFloat32, 2)),
          clears_(call.integers.items[1] != 0),
          features_(query_.shape[3]),
          width_(value_.shape[3]) {
        const Index scores[] = {query_.shape[0], query_.shape[1], query_.shape[2], key_.shape[2]};
        require(factors_ != nullptr, "it has no scale");
        require(key_.data != nullptr && value_.data != nullptr, "it has no keys");
        bool fits = key_.shape[0] == scores[0] && scores[1] % key_.shape[1] == 0 &&
                    key_.shape[3] == features_ && output_.shape[3] == width_;
        for (int axis = 0; axis < 4; ++axis) {
            const auto broadcasts = [&](const auto& x) {
                return !x.data || x.shape[axis] == scores[axis] || (axis < 3 && x.shape[axis] == 1);
            };
            fits = fits && broadcasts(bias_) && broadcasts(kept_);
            if (axis == 3) break;
            fits = fits && value_.shape[axis] == key_.shape[axis] &&
                   output_.shape[axis] == scores[axis];
        }
        require(fits, "the shapes of its operands do not fit");
        // The true batch size and numbers of queries and keys.
        const auto* sizes = optional<std::int32_t>(call, kTrueSizes, Type::kInt32, 3);
        batch_ = sizes ? within(sizes[0], 0, scores[0]) : scores[0];
        queries_ = sizes ? within(sizes[1], 0, scores[2]) : scores[2];
        keys_ = sizes ? within(sizes[2], 1, scores[3]) : scores[3];
    }

    void run(const Call& call) const {
        const Index shared = key_.shape[1];
        const Index rows = queries_ * (query_.shape[1] / shared);
        if (batch_ * rows == 0) return;
        const Index work = batch_ * shared * rows * keys_ * pieces(features_ + width_, kLanes);
        const Index tasks = task_count(call, work);
        // Each part packs the keys and values again.
        const Index parts = within(pieces(tasks, batch_ * shared), 1, pieces(rows, 128));
        const Index count = batch_ * shared * parts;
        in_shares(call, count, work / count, [&](Range some) {
            for (Index task = some.begin; task < some.end; ++task) {
                attend(task / parts / shared, task / parts % shared,
                       share(rows, task % parts, parts));
            }
        });
    }

protected:
    static constexpr Index kPanel = (kRegisters == 32 ? 4 : 2) * kLanes;
    static constexpr Index kTile = tile_rows(kPanel / kLanes);
    static constexpr Index kTiles = 4;
    static constexpr Index kDepth = 256;

    // `rows` counts the queries of all heads that share this head's keys.
    void attend(Index batch, Index head, Range rows) const {
        const Index key_room = rounded_up(keys_, kPanel);
        const Index stride = key_room + 16;
        const Index value_room = rounded_up(width_, kPanel) * keys_;
        auto* keys =
            scratch_of<float>((key_room * features_) + value_room + (kTiles * kTile * stride));
        float* values = keys + (key_room * features_);
        float* scores = values + value_room;
        pack_turned(key_, batch, head, keys);
        pack(value_, batch, head, values);
        const Index first_head = head * (query_.shape[1] / key_.shape[1]);
        const Index each = evened(rows.size(), kTiles * kTile);
        for (Index first = rows.begin; first < rows.end; first += each) {
            const Index count = lesser(each, rows.end - first);
            const Index tiles = pieces(count, kTile);
            Rows scoring[kTiles];
            Rows mixing[kTiles];
            Index heads[kTiles * kTile];
            Index positions[kTiles * kTile];
            for (Index tile = 0; tile < tiles; ++tile) {
                const Range some = share(count, tile, tiles);
                float* own = scores + (some.begin * stride);
                scoring[tile] = matrix_rows(own, stride, features_, own, stride, some.size());
                mixing[tile] = scoring[tile];
                for (Index i = some.begin; i < some.end; ++i) {
                    heads[i] = first_head + ((first + i) / queries_);
                    positions[i] = (first + i) % queries_;
                    scoring[tile].inputs[i - some.begin] =
                        same_bits<const Word*>(query_.row(batch, heads[i], positions[i]));
                    mixing[tile].outputs[i - some.begin] =
                        same_bits<Word*>(output_.row(batch, heads[i], positions[i]));
                }
            }
            for (Index at = 0; at < keys_; at += kPanel) {
                const Index columns = lesser(kPanel, rounded_up(keys_ - at, kLanes));
                multiply_tiles({scoring, tiles}, keys + (at * features_), at, columns, false);
            }
            float factors[kTiles * kTile];
            for (Index i = 0; i < count; ++i) {
                factors[i] = exponentiate(scores + (i * stride), batch, heads[i], positions[i]);
            }
            mix(mixing, tiles, values);
            for (Index i = 0; i < count; ++i) {
                float* y = output_.row(batch, heads[i], positions[i]);
                for (Index at = 0; at < width_; at += kLanes) {
                    store(y + at, load(y + at, width_ - at) * factors[i], width_ - at);
                }
            }
        }
    }

    static void multiply_tiles(List<Rows> tiles, const float* weights, Index first, Index columns,
                               bool resumes) {
        // What comes next follows in memory, as a rule.
        const Index depth = tiles.items[0].length;
        const auto next = same_bits<std::uintptr_t>(weights + (depth * kPanel));
        const Index step = lesser(pieces(kPanel * 4, tiles.size), kLongestFetch);
        Panel panel{
            same_bits<const Word*>(weights), kPanel, first, columns, resumes, nullptr, next, step};
        for (Index tile = 0; tile < tiles.size; ++tile, panel.ahead += step * depth) {
            multiply<Floats>(tiles.items[tile], panel);
        }
    }

    void mix(Rows* tiles, Index count, const float* values) const {
        const Index each = evened(keys_, kDepth);
        Index first = 0;
        for (Index at = 0; at < width_; at += kPanel) {
            for (first = 0; first < keys_; first += each) {
                for (Index tile = 0; tile < count; ++tile) {
                    tiles[tile].offsets = &first;
                    tiles[tile].length = lesser(each, keys_ - first);
                }
                const float* panel = values + (at * keys_) + (first * kPanel);
                multiply_tiles({tiles, count}, panel, at, lesser(kPanel, width_ - at), first > 0);
            }
        }
        for (Index tile = 0; tile < count; ++tile) tiles[tile].offsets = &kNoOffset;
    }

    // Panels of a head's positions, with a row for each feature.
    void pack_turned(const Heads<const float>& x, Index batch, Index head, float* panels) const {
        const Index features = x.shape[3];
        for (Index first = 0; first < keys_; first += kPanel) {
            const Index count = lesser(kPanel, keys_ - first);
            float* panel = panels + (first * features);
            for (Index at = 0; at < features && count % kLanes != 0; ++at) {
                store(panel + (at * kPanel) + (count / kLanes * kLanes), Floats{});
            }
            transpose_block(x.row(batch, head, first), x.strides[2], count, features, panel,
                            kPanel);
        }
    }

    // Panels of its features, with a row for each position.
    void pack(const Heads<const float>& x, Index batch, Index head, float* panels) const {
        const Index features = x.shape[3];
        for (Index key = 0; key < keys_; ++key) {
            const float* from = x.row(batch, head, key);
            for (Index at = 0; at < features; at += kLanes) {
                float* to = panels + (((at / kPanel * keys_) + key) * kPanel) + (at % kPanel);
                store(to, load(from + at, features - at));
            }
        }
    }

    static INLINE Ints are_kept(const std::uint8_t* flags, Index count) {
        Flags some{};
        __builtin_memcpy(&some, flags, count >= kLanes ? kLanes : count);
        return __builtin_convertvector(some, Ints) != 0;
    }

    // Turns a query's products into weights, and returns what makes them sum to 1.
    float exponentiate(float* scores, Index batch, Index head, Index position) const {
        const float* bias = bias_.data ? bias_.row(batch, head, position) : nullptr;
        const std::uint8_t* kept = kept_.data ? kept_.row(batch, head, position) : nullptr;
        const Index keys = keys_;
        const float scale = factors_[0];
        const Floats fill = all(factors_[1]);
        // Bare products keep their order, so their scale can wait for the second pass.
        const bool is_bare = !kept && !bias && scale > 0 && scale <= 1;
        Floats peaks = all(-kInfinity);
        if (is_bare) {
            if (const Index rest = keys % kLanes; rest > 0) {
                float* last = scores + keys - rest;
                store(last, first_lanes(rest) ? load(last) : peaks);
            }
            _Pragma("GCC unroll 4") for (Index at = 0; at < keys; at += kLanes) peaks =
                at_least(peaks, load(scores + at));
        } else {
            for_vectors(
                keys, [&](Index at, Index lanes) __attribute__((always_inline)) {
                    Floats x = unfused(load(scores + at) * scale);
                    if (kept) x = are_kept(kept + at, lanes) ? x : fill;
                    if (bias) x += load(bias + at, lanes);
                    if (lanes < kLanes) x = first_lanes(lanes) ? x : all(-kInfinity);
                    store(scores + at, x);
                    peaks = at_least(peaks, x);
                });
        }
        const float factor = is_bare ? scale * kLog2E : kLog2E;
        float peak = largest_lane(peaks);
        if (clears_ && peak == -kInfinity) peak = 0;
        Floats sums{};
        _Pragma("GCC unroll 2") for (Index at = 0; at < keys; at += kLanes) {
            const Floats weights = power_of_two((load(scores + at) - peak) * factor);
            store(scores + at, weights);
            sums += weights;
        }
        const float sum = sum_of_lanes(sums);
        return sum == 0 ? 0 : 1 / sum;
    }

    Heads<const float> query_, key_, value_, bias_;
    Heads<float> output_;
    Heads<const std::uint8_t> kept_;
    const float* factors_;
    bool clears_;
    Index features_, width_;
    Index batch_ = 0, queries_ = 0, keys_ = 0;
};

inline void attention(const Call& call) {
    require_counts(call, Attention::kOutput + 1, 2);
    Attention(call).run(call);
}

}  // namespace
}  // namespace onnx2jax
