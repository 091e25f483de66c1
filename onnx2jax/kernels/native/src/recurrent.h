// One direction of an LSTM with the usual activations. Each thread takes some of the batch through
// all the steps, so that none waits for another.
#pragma once

#include "activations.h"
#include "tile.h"

namespace onnx2jax {
namespace {

// Its operands: the input's share of the gates as (steps, batch, 4 * size), in ONNX's order; panels
// of the recurrent weights; the first h and c as (2, batch, size); and perhaps each row's length.
// The result is (steps + 2, batch, size), and ends with the last h and c. Its integer reverses it.
class Lstm {
public:
    explicit Lstm(const Call& call)
        : gates_(tensor(call, 0, Type::kFloat32, 3)),
          w_(tensor(call, 1, Type::kFloat32, 4)),
          first_(tensor(call, 2, Type::kFloat32, 3)),
          y_(tensor(call, 4, Type::kFloat32, 3)),
          steps_(gates_.shape[0]),
          batch_(gates_.shape[1]),
          size_(y_.shape[2]),
          width_(w_.shape[3]),
          lengths_(optional<std::int32_t>(call, 3, Type::kInt32, batch_)),
          reverses_(call.integers.items[0] != 0) {
        require(size_ > 0 && gates_.shape[2] == 4 * size_ &&
                    size_of(first_) == 2 * batch_ * size_ && y_.shape[0] == steps_ + 2 &&
                    y_.shape[1] == batch_,
                "the shapes of its operands do not fit");
        require(is_panel_width(width_) && w_.shape[0] == 1 &&
                    w_.shape[1] == pieces(4 * size_, width_) && w_.shape[2] == size_,
                "its weights do not fit its state");
    }

    void run(const Call& call) const {
        const Index tiles = pieces(batch_, tile_rows(width_ / kLanes));
        const Index work = steps_ * batch_ * size_ * pieces(4 * size_, kLanes);
        const Index threads = lesser(call.pool.threads, task_count(call, work));
        const Index parts = lesser(rounded_up(tiles, threads), batch_);
        in_shares(call, parts, work / greater(parts, 1), [&](Range some) {
            for (Index part = some.begin; part < some.end; ++part)
                run_rows(share(batch_, part, parts));
        });
    }

private:
    [[nodiscard]] float* at(const Tensor& x, Index step, Index row) const {
        return floats_of(x) + (((step * batch_) + row) * x.shape[2]);
    }

    static void copy(const float* from, Index count, float* to) {
        for_vectors(count,
                    [=](Index i, Index lanes) { store(to + i, load(from + i, lanes), lanes); });
    }

    void run_rows(Range rows) const {
        float* h = at(y_, steps_, rows.begin);
        float* c = at(y_, steps_ + 1, rows.begin);
        copy(floats_of(first_) + (rows.begin * size_), rows.size() * size_, h);
        copy(floats_of(first_) + ((batch_ + rows.begin) * size_), rows.size() * size_, c);
        auto* gates = scratch_of<float>(rows.size() * 4 * size_);
        const Rows tile = matrix_rows(h, size_, size_, gates, 4 * size_, rows.size());
        const Index panels = w_.shape[1];
        for (Index turn = 0; turn < steps_; ++turn) {
            const Index step = reverses_ ? steps_ - 1 - turn : turn;
            copy(at(gates_, step, rows.begin), rows.size() * 4 * size_, gates);
            for (Index count = 0; count < panels; ++count) {
                // Going back and forth, a step starts with the weights that are still in the cache.
                const Index first = (turn % 2 == 0 ? count : panels - 1 - count) * width_;
                const Word* weights = static_cast<const Word*>(w_.data) + (first * size_);
                const Index columns = lesser(width_, (4 * size_) - first);
                const auto itself = same_bits<std::uintptr_t>(weights);
                multiply<Floats>(tile, {weights, width_, first, columns, true, nullptr, itself, 0});
            }
            for (Index i = 0; i < rows.size(); ++i) {
                float* y = at(y_, step, rows.begin + i);
                if (lengths_ && step >= lengths_[rows.begin + i]) {
                    clear(y);
                } else {
                    advance(gates + (i * 4 * size_), c + (i * size_), y);
                    copy(y, size_, h + (i * size_));
                }
            }
        }
        for (Index i = 0; i < rows.size() && lengths_; ++i) {
            if (lengths_[rows.begin + i] > 0) continue;
            clear(h + (i * size_));
            clear(c + (i * size_));
        }
    }

    void clear(float* row) const {
        for_vectors(size_, [=](Index i, Index lanes) { store(row + i, Floats{}, lanes); });
    }

    void advance(const float* gates, float* c, float* h) const {
        const Index size = size_;
        for_vectors(
            size, [=](Index i, Index lanes) __attribute__((always_inline)) {
                const auto gate = [=](Index index) {
                    return load(gates + (index * size) + i, lanes);
                };
                const Floats memory =
                    gated(load(c + i, lanes), gate(2)) + gated(tanh(gate(3)), gate(0));
                store(c + i, memory, lanes);
                store(h + i, gated(tanh(memory), gate(1)), lanes);
            });
    }

    const Tensor &gates_, &w_, &first_, &y_;
    Index steps_, batch_, size_, width_;
    const std::int32_t* lengths_;
    bool reverses_;
};

inline void lstm(const Call& call) {
    require_counts(call, 5, 1);
    Lstm(call).run(call);
}

}  // namespace
}  // namespace onnx2jax
