#include "../abi.h"

// The widest instruction set that this processor runs: 0 portable, 1 AVX2, 2 AVX-512.
// It is asked of the portable build, before any other is loaded.
AMGN_EXPORT int amgn_instruction_set() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"));
#else
  return 0;
#endif
}
