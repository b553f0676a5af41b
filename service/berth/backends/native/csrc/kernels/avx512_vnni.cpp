#ifdef __x86_64__
#define BERTH_SET avx512_vnni
#define BERTH_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512vnni"
#define BERTH_BITS 512
#define BERTH_VNNI 1
#include "all.h"
#endif
