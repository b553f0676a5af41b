#ifdef __aarch64__
#define BERTH_SET neon_i8mm
#ifdef __clang__
#define BERTH_TARGET "i8mm"
#else
#define BERTH_TARGET "arch=armv8.2-a+i8mm"
#endif
#define BERTH_BITS 128
#define BERTH_DOTPROD 0
#define BERTH_I8MM 1
#include "all.h"
#endif
