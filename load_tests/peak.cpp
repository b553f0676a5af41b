// Billions of operations a second on one core, from the bare instructions and no memory.
// kernels.py builds it for each instruction set. It prints the rate for fp32, then for int8.
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#ifdef __AVX512BW__
using Vector = __m512i;
#else
using Vector = __m256i;
#endif

#define FP32(sum) asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(x));
#if defined(__AVX512VNNI__)
#define INT8(sum) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));
#elif defined(__AVXVNNI__)
#define INT8(sum) asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x));
#else
#define INT8(sum) \
  asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(spare) : "v"(x));
#endif

// Twelve independent sums hide the instructions' latency.
#define TWELVE(add) \
  add(a) add(b) add(c) add(d) add(e) add(f) add(g) add(h) add(i) add(j) add(k) add(l)

template <bool kInt8>
double rate() {
  constexpr long kTurns = 500'000;
  [[maybe_unused]] Vector x{}, spare, a{}, b{}, c{}, d{}, e{}, f{}, g{}, h{}, i{}, j{}, k{}, l{};
  const auto started = std::chrono::steady_clock::now();
  for (long turn = 0; turn < kTurns; ++turn) {
    if constexpr (kInt8) {
      TWELVE(INT8)
    } else {
      TWELVE(FP32)
    }
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  return 2.0 * kTurns * 12 * sizeof(Vector) / (kInt8 ? 1 : 4) / taken.count() / 1e9;
}

template <bool kInt8>
double median_rate() {
  double rates[15];
  for (double& one : rates) one = rate<kInt8>();
  std::nth_element(rates, rates + 7, rates + 15);
  return rates[7];
}

int main() { std::printf("%f %f\n", median_rate<false>(), median_rate<true>()); }
