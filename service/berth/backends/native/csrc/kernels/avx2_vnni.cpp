#ifdef __x86_64__
#define BERTH_SET avx2_vnni
#define BERTH_TARGET "avx2,fma,f16c,avxvnni"
#define BERTH_BITS 256
#define BERTH_VNNI 1
#include "all.h"
#endif
