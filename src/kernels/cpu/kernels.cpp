#include "kernels/cpu/kernels.h"

#define SAMESTEP_DECLARE_KERNELS(isa)                               \
  namespace samestep::cpu::isa {                                    \
  extern const MatmulKernels kMatmul;                               \
  extern const QuantisedKernels kQuantised;                         \
  extern const AttentionKernels kAttention;                         \
  extern const RowKernels kRows;                                    \
  extern const HeadKernels kHead;                                   \
  extern const ExpertKernels kExperts;                              \
  extern const ConvolutionKernels kConvolution;                     \
  extern const ScanKernels kScan;                                   \
  extern const OptimizerKernels kOptimizer;                         \
  static Kernels table() {                                          \
    return {#isa,  kMatmul,  kQuantised,   kAttention, kRows,       \
            kHead, kExperts, kConvolution, kScan,      kOptimizer}; \
  }                                                                 \
  }

#ifdef __x86_64__
SAMESTEP_DECLARE_KERNELS(avx512)
SAMESTEP_DECLARE_KERNELS(avx2)

namespace samestep::cpu::avx512_bf16 {
extern const MatmulKernels kMatmul;
extern const ExpertKernels kExperts;
static Kernels table() {
  Kernels kernels = avx512::table();
  kernels.name = "avx512_bf16";
  kernels.matmul = kMatmul;
  kernels.experts = kExperts;
  return kernels;
}
}  // namespace samestep::cpu::avx512_bf16
#endif
#ifdef __aarch64__
SAMESTEP_DECLARE_KERNELS(neon)
#else
SAMESTEP_DECLARE_KERNELS(plain)
#endif

namespace samestep::cpu {

std::vector<Kernels> runnable_kernels() {
  std::vector<Kernels> tables;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && has_avx512) tables.push_back(avx512::table());
  if (!tables.empty() && __builtin_cpu_supports("avx512bf16")) {
    // The dot instruction does twice an FMA's work at an FMA's rate on AMD's cores. Elsewhere it is
    // not known to pay, and is used only when asked for.
    tables.insert(__builtin_cpu_is("amd") ? tables.begin() : tables.end(), avx512_bf16::table());
  }
  if (has_avx2) tables.push_back(avx2::table());
#endif
#ifdef __aarch64__
  tables.push_back(neon::table());  // Every such CPU has NEON, and at::vec always uses it there.
#else
  tables.push_back(plain::table());
#endif
  return tables;
}

}  // namespace samestep::cpu
