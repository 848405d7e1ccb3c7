#include "kernels/cpu/kernels.h"

#include <ATen/cpu/Utils.h>

#define SAMESTEP_DECLARE_KERNELS(isa)                                         \
  namespace samestep::cpu::isa {                                              \
  extern const MatmulKernels kMatmul;                                         \
  extern const QuantisedKernels kQuantised;                                   \
  extern const AttentionKernels kAttention;                                   \
  extern const RowKernels kRows;                                              \
  extern const HeadKernels kHead;                                             \
  extern const ExpertKernels kExperts;                                        \
  extern const ConvolutionKernels kConvolution;                               \
  extern const ScanKernels kScan;                                             \
  extern const DeltaKernels kDelta;                                           \
  extern const OptimizerKernels kOptimizer;                                   \
  static Kernels table() {                                                    \
    return {#isa,     kMatmul,      kQuantised, kAttention, kRows,     kHead, \
            kExperts, kConvolution, kScan,      kDelta,     kOptimizer};      \
  }                                                                           \
  }

#ifdef __x86_64__
SAMESTEP_DECLARE_KERNELS(avx512)
SAMESTEP_DECLARE_KERNELS(avx2)

namespace samestep::cpu::avx512_bf16 {
extern const MatmulKernels kMatmul;
extern const QuantisedKernels kQuantised;
extern const ExpertKernels kExperts;
static Kernels table() {
  return avx512::table().with("avx512_bf16", kMatmul, kQuantised, kExperts, avx512::kAttention);
}
}  // namespace samestep::cpu::avx512_bf16

namespace samestep::cpu::amx {
extern const MatmulKernels kMatmul;
extern const QuantisedKernels kQuantised;
extern const ExpertKernels kExperts;
extern const AttentionKernels kAttention;
static Kernels table() {
  return avx512::table().with("amx", kMatmul, kQuantised, kExperts, kAttention);
}
}  // namespace samestep::cpu::amx
#endif
#ifdef __aarch64__
SAMESTEP_DECLARE_KERNELS(neon)
#else
SAMESTEP_DECLARE_KERNELS(plain)
#endif

namespace samestep::cpu {
namespace {

std::vector<Kernels> built_in_kernels() {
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
    // This also asks Linux for the tile registers, which a process may not use until then.
    if (at::cpu::init_amx()) tables.insert(tables.begin(), amx::table());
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

std::vector<Kernels>& all_kernels() {
  static std::vector<Kernels> tables = built_in_kernels();
  return tables;
}

}  // namespace

Kernels Kernels::with(std::string_view new_name, const MatmulKernels& products,
                      const QuantisedKernels& codes, const ExpertKernels& expert_products,
                      const AttentionKernels& attention_products) const {
  return {new_name,    products, codes, attention_products, rows, head, expert_products,
          convolution, scan,     delta, optimizer};
}

std::vector<Kernels> runnable_kernels() { return all_kernels(); }

void add_kernels(const Kernels& kernels, bool as_fastest) {
  all_kernels().insert(as_fastest ? all_kernels().begin() : all_kernels().end(), kernels);
}

}  // namespace samestep::cpu
