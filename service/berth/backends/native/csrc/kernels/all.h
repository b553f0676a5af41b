// Compiles every kernel for the instruction set that the including file names.
//
// The target is set here, after the shared headers, and not by a flag. Otherwise the linker
// could keep this file's copy of an inline function for CPUs that cannot run it.
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <type_traits>
#include <utility>

#include "../kernels.h"

#define BERTH_PRAGMA(...) BERTH_PRAGMA_TEXT(__VA_ARGS__)
#define BERTH_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)

#ifdef __aarch64__
#define BERTH_INTRINSICS <arm_neon.h>
#else
#define BERTH_INTRINSICS <immintrin.h>
#endif

#if defined(BERTH_EMULATE)  // For tests: SIMDe stands in for the instructions that a CPU lacks.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#elif defined(__clang__)
#include BERTH_INTRINSICS
BERTH_PRAGMA(clang attribute push(__attribute__((target(BERTH_TARGET))), apply_to = function))
#else
#pragma GCC diagnostic push  // GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include BERTH_INTRINSICS
#pragma GCC diagnostic pop
#pragma GCC push_options
BERTH_PRAGMA(GCC target(BERTH_TARGET))
#endif

namespace berth::BERTH_SET {
namespace {

// clang-format off
#include "simd.h"
#include "functions.h"
#include "rows.h"
#include "tiles.h"
#include "matmul.h"
#include "attention_products.h"
#include "attention.h"
// clang-format on

}  // namespace

extern const Kernels kernels{kPanel, kTileRows, kInt8Layout, pack,      matmul,
                             norm,   attend,    lstm_cell,   add_halves};

}  // namespace berth::BERTH_SET

#if defined(BERTH_EMULATE)
#elif defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
