#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/cuda/activation.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/buckets.h"
#include "kernels/cuda/delta_rule.h"
#include "kernels/cuda/head.h"
#include "kernels/cuda/mamba.h"
#include "kernels/cuda/norms.h"
#include "kernels/cuda/optimizer.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/product_gradients.h"
#include "kernels/cuda/product_tma.h"
#include "kernels/cuda/quantise.h"
#include "kernels/cuda/routing.h"
#include "kernels/cuda/sum_rows.h"
#include "ops/cuda/paths.h"
#include "ops/weight.h"

namespace samestep::cuda {

using Gradients = std::vector<Tensor>;

struct Card {
  at::Device device;
  std::string name;
  int64_t capability;    // 90 for sm_90.
  int64_t shared_bytes;  // The most that a block may have.
  int64_t processors;
};

// total = beta total + alpha a b, by cuBLAS. The factors are BF16, and the total is BF16 or FP32.
void library_product(const Tensor& a, const Tensor& b, Tensor total, double beta, double alpha);

// All that the backend launches, in a table so that a test can substitute a faulty entry.
struct Kernels {
  decltype(&cuda::library_product) library_product = cuda::library_product;
  decltype(&cuda::multiply) multiply = cuda::multiply;
  decltype(&cuda::multiply_with_tma) multiply_with_tma = cuda::multiply_with_tma;
  decltype(&cuda::multiply_fp32) multiply_fp32 = cuda::multiply_fp32;
  decltype(&cuda::multiply_transposed) multiply_transposed = cuda::multiply_transposed;
  decltype(&cuda::add_weight_gradient) add_weight_gradient = cuda::add_weight_gradient;
  decltype(&cuda::quantise_rows) quantise_rows = cuda::quantise_rows;
  decltype(&cuda::activate_backward) activate_backward = cuda::activate_backward;
  decltype(&cuda::gate) gate = cuda::gate;
  decltype(&cuda::soft_cap) soft_cap = cuda::soft_cap;
  decltype(&cuda::rms_norm) rms_norm = cuda::rms_norm;
  decltype(&cuda::rms_norm_backward) rms_norm_backward = cuda::rms_norm_backward;
  decltype(&cuda::rope_table) rope_table = cuda::rope_table;
  decltype(&cuda::head_norm_rope) head_norm_rope = cuda::head_norm_rope;
  decltype(&cuda::head_norm_rope_backward) head_norm_rope_backward = cuda::head_norm_rope_backward;
  decltype(&cuda::route) route = cuda::route;
  decltype(&cuda::sort_choices) sort_choices = cuda::sort_choices;
  decltype(&cuda::sum_rows) sum_rows = cuda::sum_rows;
  decltype(&cuda::attend) attend = cuda::attend;
  decltype(&cuda::attend_backward) attend_backward = cuda::attend_backward;
  decltype(&cuda::mamba_step) mamba_step = cuda::mamba_step;
  decltype(&cuda::delta_step) delta_step = cuda::delta_step;
  decltype(&cuda::delta_backward) delta_backward = cuda::delta_backward;
  decltype(&cuda::score) score = cuda::score;
  decltype(&cuda::differentiate_score) differentiate_score = cuda::differentiate_score;
  decltype(&cuda::draw) draw = cuda::draw;
  decltype(&cuda::adamw) adamw = cuda::adamw;
};

// A range of addresses, which stay reserved while the memory behind them comes and goes.
class Reservation {
 public:
  virtual ~Reservation() = default;

  virtual void* address() const = 0;
  // These must alternate. It begins released.
  virtual void commit() = 0;
  virtual void release() = 0;
};

// Records what some work launches, without running it, and returns a function that launches it
// again. The graphs of one Capture share their temporaries' memory, so only one may run at a time.
using Replay = std::function<void()>;
using Capture = std::function<Replay(const std::function<void()>& work)>;

// What the backend asks of the CUDA runtime.
struct Runtime {
  Stream (*current_stream)(at::Device device);
  std::unique_ptr<Reservation> (*reserve)(at::Device device, int64_t bytes);
  Capture (*new_capture)(at::Device device);
};

// What the backend runs on: a card, or in tests the host's memory and emulated kernels.
struct Platform {
  Card card;
  Runtime runtime;
  Kernels kernels = {};
  EnabledPaths paths = {};
  std::function<void(Path path)> on_refusal = {};  // Of sizes outside an enabled path's limits.
  int64_t library_rows = kLibraryRows;
  int64_t most_partials = kMostPartials;
  // How often an op has run in its portable form, which may wait for the card.
  std::shared_ptr<std::atomic<int64_t>> portable_runs = std::make_shared<std::atomic<int64_t>>();

  // Whether an op takes this path, given whether its sizes fit. If not, it must be portable.
  bool takes(Path path, bool fits = true) const;
  bool may_use_warpgroups() const { return card.capability != 90 || paths.has(Path::kWarpgroups); }
  // For the paths that only sm_90 has.
  bool has_on_hopper(Path path) const {
    return card.capability == 90 && may_use_warpgroups() && paths.has(path);
  }
  // As in AttentionOptions, for a batch of so many sequences.
  int64_t partials_per_row(int64_t rows) const {
    return std::max<int64_t>(most_partials / rows, 1);
  }

  Stream stream() const { return runtime.current_stream(card.device); }
  Tensor empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  // As Backend::upload. LibTorch's allocators reuse the pinned buffer and the card's.
  Tensor upload(const Tensor& host) const;
  Tensor upload_bytes(std::span<const std::byte> bytes) const;

  template <class T>
  Tensor upload(const std::vector<T>& values) const {
    return upload_bytes(std::as_bytes(std::span(values)));
  }

  // A tensor as a kernel sees it: null if it is undefined. A uint16_t stands for a BF16 value.
  template <class T = float>
  T* data(const Tensor& tensor) const {
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, int64_t>) {
      return static_cast<T*>(address(tensor, c10::CppTypeToScalarType<T>::value));
    } else {
      return static_cast<T*>(
          address(tensor, std::is_same_v<T, uint16_t> ? at::kBFloat16 : at::ScalarType::Undefined));
    }
  }

  // For a tensor of bytes that holds an array of T.
  template <class T>
  List<T> list(const Tensor& bytes) const {
    return {data<T>(bytes), static_cast<int64_t>(bytes.nbytes() / sizeof(T))};
  }

 private:
  void* address(const Tensor& tensor, at::ScalarType type) const;
};

// The platform of a real GPU.
Platform platform_of(at::Device device);

// The tensor, detached, contiguous and aligned for any kernel. An undefined one stays undefined.
Tensor plain(const Tensor& tensor);
inline Tensor plain_bf16(const Tensor& tensor) { return plain(tensor.detach().to(at::kBFloat16)); }

}  // namespace samestep::cuda
