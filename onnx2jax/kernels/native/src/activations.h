// Elementary functions of vectors. The polynomials are minimax fits, and a NaN passes through.
#pragma once

#include "vectors.h"

namespace onnx2jax {
namespace {

constexpr float kLog2E = 1.44269504F;
// Adding this rounds a small number to an integer, which the sum's lowest bits then hold.
constexpr float kRounder = 12582912.0F;

template <class... Lower>
INLINE Floats polynomial(Floats x, float highest, Lower... lower) {
    Floats y = all(highest);
    ((y = y * x + lower), ...);
    return y;
}

// 2^x for x <= 128, to 2e-7 of itself. It is exactly zero below -126.5.
INLINE Floats power_of_two(Floats x) {
    x = at_least(x, all(-127.0F));
    const Floats shifted = x + (kRounder + 127);
    const Floats fraction = x - (shifted - (kRounder + 127));
    return same_bits<Floats>(same_bits<Bits>(shifted) << 23) *
           polynomial(fraction, 0.00132647352F, 0.00967151754F, 0.0555073377F, 0.24022242F,
                      0.693146978F, 1.0F);
}

// x * sigmoid(gate)
INLINE Floats gated(Floats x, Floats gate) {
    return x / (1.0F + power_of_two(at_most(gate * -kLog2E, all(128.0F))));
}

// To 1e-6 of itself. Near zero, the quotient would lose its digits.
INLINE Floats tanh(Floats x) {
    const Floats e = power_of_two(at_most(x * (-2 * kLog2E), all(100.0F)));
    const Floats series = x * polynomial(x * x, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
    return magnitude(x) < 0.2F ? series : (1.0F - e) / (1.0F + e);
}

// Beyond this, the normal distribution's tail is zero in float32.
constexpr float kFarTail = 14;

// The share of that distribution above `a`, from 0 to `kFarTail`. The polynomial is its logarithm.
INLINE Floats normal_tail(Floats a) {
    return power_of_two(polynomial(a, 2.38629473e-05F, -0.000689349727F, 0.00782352212F,
                                   -0.0530276808F, -0.459041512F, -1.15112185F, -1.0F));
}

// To 2e-7.
INLINE Floats gelu(Floats x) {
    const Floats a = at_most(magnitude(x), all(kFarTail));
    return at_least(x, Floats{}) - a * normal_tail(a);
}

constexpr float kGateLinear = 1.59576912F;
constexpr float kGateCubic = 0.0713548163F;

INLINE Floats gelu_by_tanh(Floats x) { return gated(x, x * (kGateLinear + kGateCubic * x * x)); }

// The nearest integer within the bounds, with ties to even. As in QuantizeLinear, NaN gives `low`.
INLINE Floats level(Floats x, float low, float high) {
    return (at_most(at_least(all(low), x), all(high)) + kRounder) - kRounder;
}

}  // namespace
}  // namespace onnx2jax
