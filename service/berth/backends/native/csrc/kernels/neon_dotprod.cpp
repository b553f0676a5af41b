#ifdef __aarch64__
#define BERTH_SET neon_dotprod
#ifdef __clang__
#define BERTH_TARGET "dotprod"
#else
#define BERTH_TARGET "arch=armv8.2-a+dotprod"
#endif
#define BERTH_BITS 128
#define BERTH_DOTPROD 1
#define BERTH_I8MM 0
#include "all.h"
#endif
