// What the kernels need of Arm's NEON. x86.h has the same names.

using Raw = int32x4_t;

// The dot-product instructions multiply bytes of one sign, so the inputs are signed too.
constexpr Int8Layout kInt8Layout{.input_offset = 128, .steps_together = BERTH_I8MM ? 2 : 1};
// An instruction multiplies as many 16-bit integers as floats.
constexpr bool kGainsByShorts = false;
struct ShortProducts;

BERTH_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
BERTH_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// If `x` is NaN, these give NaN.
BERTH_INLINE Floats at_least(Floats x, Floats low) { return vmaxq_f32(x, low); }
BERTH_INLINE Floats at_most(Floats x, Floats high) { return vminq_f32(x, high); }

// Without this, GCC loads every row's step before the first product, and runs out of registers.
BERTH_INLINE void keep_in_order() { asm volatile(""); }

// Each kind of product takes one step of a row, and adds it times each lane to that lane's sum.
struct FloatProducts {
  using Vector = Floats;
  static BERTH_INLINE float load_step(const float* x) {
    keep_in_order();
    return *x;
  }
  static BERTH_INLINE void add(float step, Floats lanes, Floats& sums) {
    sums = vfmaq_n_f32(sums, lanes, step);
  }
};

struct ByteProducts {
  using Vector = Raw;
#if BERTH_DOTPROD
  // Only its first four bytes count. The rows' scales follow the last step, so all eight exist.
  static BERTH_INLINE int8x8_t load_step(const float* x) { return load<int8x8_t>(x); }
  static BERTH_INLINE void add(int8x8_t step, Raw lanes, Raw& sums) {
    sums = vdotq_lane_s32(sums, vreinterpretq_s8_s32(lanes), step, 0);
  }
#else
  static BERTH_INLINE int8x16_t load_step(const float* x) {
    keep_in_order();
    return vreinterpretq_s8_s32(vdupq_n_s32(load<int32_t>(x)));
  }
  // Weights lie within 64, so two products fit in 16 bits.
  static BERTH_INLINE void add(int8x16_t step, Raw lanes, Raw& sums) {
    const int8x16_t weights = vreinterpretq_s8_s32(lanes);
    const int16x8_t low = vmull_s8(vget_low_s8(step), vget_low_s8(weights));
    sums = vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(step, weights)));
  }
#endif
};

// Four vectors as one of bytes, in order: clamped from 0 to 255, less the input's offset.
BERTH_INLINE Raw to_bytes(Raw a, Raw b, Raw c, Raw d) {
  const uint16x8_t low = vqmovun_high_s32(vqmovun_s32(a), b);
  const uint16x8_t high = vqmovun_high_s32(vqmovun_s32(c), d);
  return vreinterpretq_s32_u8(veorq_u8(vqmovn_high_u16(vqmovn_u16(low), high), vdupq_n_u8(128)));
}

BERTH_INLINE void add_eight_halves(const uint16_t* halves, float* sums) {
  for (Index at = 0; at < 8; at += kLanes) {
    const Floats widened = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves + at)));
    store(sums + at, load(sums + at) + widened);
  }
}
