#ifdef __aarch64__
#define BERTH_SET neon
#ifdef __clang__
#define BERTH_TARGET "neon"
#else
#define BERTH_TARGET "+simd"
#endif
#define BERTH_BITS 128
#define BERTH_DOTPROD 0
#define BERTH_I8MM 0
#include "all.h"
#endif
