#ifdef __x86_64__
#define BERTH_SET avx2
#define BERTH_TARGET "avx2,fma,f16c"
#define BERTH_BITS 256
#define BERTH_VNNI 0
#include "all.h"
#endif
