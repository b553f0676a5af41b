// Activations, to about 2e-7. The polynomials are minimax fits. NaN stays NaN.

constexpr float kLog2E = 1.44269504f;

template <class... Rest>
BERTH_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats y = splat(highest);
  ((y = fma(y, x, splat(rest))), ...);
  return y;
}

// For `x` from -126 to 126.
BERTH_INLINE Floats exp2(Floats x) {
  Floats biased = x + (kRounder + 127);
  Floats fraction = x - (biased - (kRounder + 127));
  return Floats(Words(biased) << 23) * polynomial(fraction, 1.32647424e-3f, 9.67151765e-3f,
                                                  5.55073358e-2f, 0.240222424f, 0.693147004f, 1.0f);
}

// For `x` of at most 0. It stops far short of denormals, which would slow the next matmul.
BERTH_INLINE Floats exp2_of_negative(Floats x) { return exp2(at_least(x, splat(-64))); }

// Of `x + Offset`, for `x` of at most 0, to 1e-4.
template <int Offset>
BERTH_INLINE Floats rough_exp2(Floats x) {
  x = at_least(x, splat(-64));
  Floats biased = x + (kRounder + 127 + Offset);
  Floats fraction = x - (biased - (kRounder + 127 + Offset));
  return Floats(Words(biased) << 23) *
         polynomial(fraction, 5.50089287e-2f, 0.242210959f, 0.693282927f, 1.0f);
}

BERTH_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  Floats power = at_most(at_least(x * -kLog2E, splat(-64)), splat(64));
  return factor / (1.0f + exp2(power));
}

// It is `relu(x) - |x| * P(X > |x|)`, and the logarithm of that tail is smooth.
BERTH_INLINE Floats gelu(Floats x) {
  Floats size = at_most(abs(x), splat(6));
  Floats tail = exp2(polynomial(size, 2.99242893e-5f, -7.39874959e-4f, 7.97746424e-3f,
                                -5.3238187e-2f, -0.458915681f, -1.15114713f, -1.0f));
  return at_least(x, splat(0)) - size * tail;
}

template <Activation kind>
BERTH_INLINE Floats activate(Floats x) {
  if constexpr (kind == Activation::gelu) return gelu(x);
  if constexpr (kind == Activation::gelu_tanh) {
    return times_sigmoid(x, x * polynomial(x * x, 1.59576912f * 0.044715f, 1.59576912f));
  }
  if constexpr (kind == Activation::relu) return at_least(x, splat(0));
  if constexpr (kind == Activation::silu) return times_sigmoid(x, x);
  if constexpr (kind == Activation::tanh) return times_sigmoid(splat(2), x + x) - 1.0f;
  return x;
}
