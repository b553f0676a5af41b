// Chooses among the instruction sets. Only the files in kernels/ use any that a CPU may lack.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace berth {

#define BERTH_DECLARE(set)      \
  namespace set {               \
  extern const Kernels kernels; \
  }
BERTH_DECLARE(avx2)
BERTH_DECLARE(avx2_vnni)
BERTH_DECLARE(avx512)
BERTH_DECLARE(avx512_vnni)
BERTH_DECLARE(neon)
BERTH_DECLARE(neon_dotprod)
BERTH_DECLARE(neon_i8mm)

namespace {

struct Choice {
  const char* name;
  const Kernels& kernels;
  bool runs;
};

#ifdef __x86_64__
std::vector<Choice> choices() {
#ifdef BERTH_EMULATE
  bool avx2 = true, avx_vnni = true, avx512 = true, avx512_vnni = true;
#else
  // Not every compiler has a name for F16C and AVX-VNNI.
  unsigned a = 0, b = 0, c = 0, d = 0;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  bool avx512_vnni = __builtin_cpu_supports("avx512vnni");
#endif
  return {{"avx512_vnni", avx512_vnni::kernels, avx512 && avx512_vnni},
          {"avx512", avx512::kernels, avx512},
          {"avx2_vnni", avx2_vnni::kernels, avx2 && avx_vnni},
          {"avx2", avx2::kernels, avx2}};
}
#else
std::vector<Choice> choices() {
#ifdef __APPLE__
  auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  bool dotprod = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
  bool dotprod = getauxval(AT_HWCAP) & (1 << 20), i8mm = getauxval(AT_HWCAP2) & (1 << 13);
#endif
  return {{"neon_i8mm", neon_i8mm::kernels, i8mm},
          {"neon_dotprod", neon_dotprod::kernels, dotprod},
          {"neon", neon::kernels, true}};
}
#endif

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices()) {
    if (choice.runs) names.push_back(choice.name);
  }
  return names;
}

bool has_amx() {
#ifdef __x86_64__
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & (1u << 25));  // AMX-INT8
#else
  return false;
#endif
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Choice& choice : choices()) {
    if (choice.runs && choice.name == instruction_set) return choice.kernels;
  }
  throw std::invalid_argument("this CPU does not run " + instruction_set);
}

}  // namespace berth
