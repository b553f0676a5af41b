#ifdef __x86_64__
#define BERTH_SET avx512
#define BERTH_TARGET "avx2,fma,f16c,avx512f,avx512bw"
#define BERTH_BITS 512
#define BERTH_VNNI 0
#include "all.h"
#endif
