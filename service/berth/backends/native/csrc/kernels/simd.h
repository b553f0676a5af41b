// Vectors of the instruction set's width. Plain arithmetic uses the compiler's own operators.

#define BERTH_INLINE inline __attribute__((always_inline))
#define BERTH_UNROLL _Pragma("GCC unroll 16")

constexpr Index kLanes = BERTH_BITS / 32;
constexpr Index kChunkVectors = kChunkSteps / kLanes;
// A tile's sums fill three quarters of the registers.
constexpr Index kPanel = 2 * kLanes;
constexpr Index kTileRows = BERTH_BITS == 256 ? 6 : 12;

using Floats = float __attribute__((vector_size(BERTH_BITS / 8)));
using Ints = int32_t __attribute__((vector_size(BERTH_BITS / 8)));
using Words = uint32_t __attribute__((vector_size(BERTH_BITS / 8)));

template <class Vector = Floats>
BERTH_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
BERTH_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Asks for some columns of every row, which may lie past the rows' end.
BERTH_INLINE void prefetch(Matrix rows, Index first, Index count) {
  for (Index row = 0; row < rows.rows; ++row) {
    for (Index at = 0; at < count; at += kChunkSteps) {
      __builtin_prefetch(rows[row] + first + at);
    }
  }
}

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

BERTH_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// `b`'s lanes are numbered after `a`'s.
template <int... From>
BERTH_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Ints{From...});
#endif
}

// Each lane changes places with the one whose index differs in `Bit`.
template <int Bit, int... Lane>
BERTH_INLINE Floats swap(Floats x, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Bit)...>(x, x);
}

template <int Bit>
BERTH_INLINE Floats swap(Floats x) {
  return swap<Bit>(x, kEachLane);
}

// Exchanges each bit of a row's index with the same bit of a lane's.
template <int Bit = 1, int... Lane>
BERTH_INLINE void transpose(Floats (&rows)[kLanes], std::integer_sequence<int, Lane...> lanes) {
  BERTH_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Bit) continue;
    const Floats a = rows[row], b = rows[row | Bit];
    rows[row] = shuffle<(Lane & Bit ? kLanes + (Lane ^ Bit) : Lane)...>(a, b);
    rows[row | Bit] = shuffle<(Lane & Bit ? kLanes + Lane : Lane | Bit)...>(a, b);
  }
  if constexpr (2 * Bit < kLanes) transpose<2 * Bit>(rows, lanes);
}

// Each lane becomes the sum of the lanes that agree with it in the bit of value 2.
BERTH_INLINE Floats sum_alternate_pairs(Floats x) {
  if constexpr (kLanes == 16) x += swap<8 % kLanes>(x);
  if constexpr (kLanes >= 8) x += swap<4 % kLanes>(x);
  return x + swap<1>(x);
}

BERTH_INLINE float sum(Floats x) {
  x = sum_alternate_pairs(x);
  return (x + swap<2>(x))[0];
}

BERTH_INLINE float largest(Floats x) {
  if constexpr (kLanes == 16) x = at_least(x, swap<8 % kLanes>(x));
  if constexpr (kLanes >= 8) x = at_least(x, swap<4 % kLanes>(x));
  x = at_least(x, swap<2>(x));
  return at_least(x, swap<1>(x))[0];
}

// Adding this to a small float rounds it, and leaves the integer in the sum's lowest bits.
constexpr float kRounder = 1.5f * (1 << 23);
