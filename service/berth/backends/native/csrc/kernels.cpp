// Chooses among the instruction sets. Only the files in kernels/ use any beyond x86-64's own.
#include "kernels.h"

#include <cpuid.h>

namespace berth {

namespace avx2 {
extern const Kernels kernels;
}
namespace avx2_vnni {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
}

namespace {

struct Choice {
  const char* name;
  const Kernels& kernels;
  bool runs;
};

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

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices()) {
    if (choice.runs) names.push_back(choice.name);
  }
  return names;
}

bool has_amx() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & (1u << 25));  // AMX-INT8
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Choice& choice : choices()) {
    if (choice.runs && choice.name == instruction_set) return choice.kernels;
  }
  throw std::invalid_argument("this CPU does not run " + instruction_set);
}

}  // namespace berth
