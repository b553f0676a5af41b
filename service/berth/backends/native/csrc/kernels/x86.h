// What the kernels need of AVX2 and AVX-512. neon.h has the same names.

#if BERTH_BITS == 512
using Raw = __m512i;
#define SIMD(name) _mm512_##name
#define SIMD_VNNI(name) _mm512_##name##_epi32
#else
using Raw = __m256i;
#define SIMD(name) _mm256_##name
#define SIMD_VNNI(name) _mm256_##name##_avx_epi32
#endif

using HalfWords = uint16_t __attribute__((vector_size(BERTH_BITS / 8)));

constexpr Int8Layout kInt8Layout{.has_16_bit_sums = !BERTH_VNNI};
constexpr bool kGainsByShorts = true;

BERTH_INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
BERTH_INLINE Floats fma(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
// If `x` is NaN, these give NaN.
BERTH_INLINE Floats at_least(Floats x, Floats low) { return SIMD(max_ps)(low, x); }
BERTH_INLINE Floats at_most(Floats x, Floats high) { return SIMD(min_ps)(high, x); }

// Without this, the compiler regroups a tile's integer sums, and runs out of registers.
BERTH_INLINE void keep_in_register([[maybe_unused]] Raw& x) {
#ifndef BERTH_EMULATE
  asm("" : "+v"(x));
#endif
}

// Each kind of product takes one step of a row, and adds it times each lane to that lane's sum.
struct FloatProducts {
  using Vector = Floats;
  static BERTH_INLINE Floats load_step(const float* x) { return splat(*x); }
  static BERTH_INLINE void add(Floats step, Floats lanes, Floats& sums) {
    sums = fma(step, lanes, sums);
  }
};

struct ShortProducts {
  using Vector = Raw;
  static BERTH_INLINE Raw load_step(const float* x) { return SIMD(set1_epi32)(load<int32_t>(x)); }
  static BERTH_INLINE void add(Raw step, Raw lanes, Raw& sums) {
#if BERTH_VNNI && !defined(BERTH_EMULATE)
    sums = SIMD_VNNI(dpwssd)(sums, step, lanes);
#else
    sums = Raw(Words(sums) + Words(SIMD(madd_epi16)(step, lanes)));
#endif
    keep_in_register(sums);
  }
};

// Without VNNI, the sums are of 16 bits.
struct ByteProducts : ShortProducts {
  static BERTH_INLINE void add(Raw step, Raw lanes, Raw& sums) {
#if BERTH_VNNI
    sums = SIMD_VNNI(dpbusd)(sums, step, lanes);
#else
    sums = Raw(HalfWords(sums) + HalfWords(SIMD(maddubs_epi16)(step, lanes)));
#endif
    keep_in_register(sums);
  }
};

// Four vectors as one of bytes, in order, and clamped from 0 to 255.
BERTH_INLINE Raw to_bytes(Raw a, Raw b, Raw c, Raw d) {
  Raw mixed = SIMD(packus_epi16)(SIMD(packs_epi32)(a, b), SIMD(packs_epi32)(c, d));
#if BERTH_BITS == 512
  Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32(Raw(order), mixed);
#else
  return _mm256_permutevar8x32_epi32(mixed, Raw(Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#endif
}

BERTH_INLINE void add_eight_halves(const uint16_t* halves, float* sums) {
  store(sums, _mm256_add_ps(load<__m256>(sums), _mm256_cvtph_ps(load<__m128i>(halves))));
}
