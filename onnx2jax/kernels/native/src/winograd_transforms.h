// Winograd's F(2, 3) and F(4, 3) along one axis: `kSide` results of three taps, from two more
// products. packing.py transforms the weights.
#pragma once

#include "vectors.h"

namespace onnx2jax {
namespace {

// F(4, 3) evaluates at zero, infinity, and plus and minus these. The usual 1 and 2 give four times
// the error.
constexpr float kNear = 0.75F;
constexpr float kFar = 1.5F;

// Returns the sum of the inputs' squares.
template <int kSide, class Read, class Write>
INLINE Floats transform(const Read& read, const Write& write) {
    Floats d[kSide + 2];
    UNROLLED for (int i = 0; i < kSide + 2; ++i) d[i] = read(i);
    Floats energy = d[0] * d[0];
    UNROLLED for (int i = 1; i < kSide + 2; ++i) energy += d[i] * d[i];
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
    return energy;
}

template <int kSide, class Read, class Write>
INLINE void transform_back(const Read& read, const Write& write) {
    Floats m[kSide + 2];
    UNROLLED for (int i = 0; i < kSide + 2; ++i) m[i] = read(i);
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

}  // namespace
}  // namespace onnx2jax
