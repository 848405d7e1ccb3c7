#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/cuda/activation.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/experts.h"
#include "kernels/cuda/head.h"
#include "kernels/cuda/mamba.h"
#include "kernels/cuda/norms.h"
#include "kernels/cuda/optimizer.h"
#include "kernels/cuda/routing.h"
#include "kernels/cuda/widening.h"
#include "ops/cuda/operators.h"

namespace samestep::cuda {

using Gradients = std::vector<Tensor>;

struct Card {
  at::Device device;
  std::string name;
  int64_t capability;    // 90 for sm_90.
  int64_t shared_bytes;  // The most that a block may have.
};

// Our launch functions, in a table so that a test can substitute a faulty one.
struct Kernels {
  decltype(&cuda::quantise_rows) quantise_rows = cuda::quantise_rows;
  decltype(&cuda::widen) widen = cuda::widen;
  decltype(&cuda::rms_norm) rms_norm = cuda::rms_norm;
  decltype(&cuda::rms_norm_backward) rms_norm_backward = cuda::rms_norm_backward;
  decltype(&cuda::head_norm_rope) head_norm_rope = cuda::head_norm_rope;
  decltype(&cuda::head_norm_rope_backward) head_norm_rope_backward = cuda::head_norm_rope_backward;
  decltype(&cuda::activate) activate = cuda::activate;
  decltype(&cuda::activate_backward) activate_backward = cuda::activate_backward;
  decltype(&cuda::route) route = cuda::route;
  decltype(&cuda::experts) experts = cuda::experts;
  decltype(&cuda::sum_rows) sum_rows = cuda::sum_rows;
  decltype(&cuda::attend) attend = cuda::attend;
  decltype(&cuda::mamba_step) mamba_step = cuda::mamba_step;
  decltype(&cuda::score) score = cuda::score;
  decltype(&cuda::differentiate_score) differentiate_score = cuda::differentiate_score;
  decltype(&cuda::draw) draw = cuda::draw;
  decltype(&cuda::adamw) adamw = cuda::adamw;
};

// What the backend runs on: a card, or in tests the host's memory and emulated kernels.
struct Platform {
  Card card;
  Stream (*current_stream)(at::Device device);
  Operators operators = libtorch_operators();
  Kernels kernels = {};
  std::function<void()> on_refusal = {};  // Tells a self-check that the portable op ran instead.
  // Limits one call of flash attention, whose backward holds two gradients per key and query head.
  int64_t most_gathered_keys = 1 << 17;

  // Returns `fits`, which says whether an op's shape is within the limits of a path that is in use.
  bool accepts(bool fits) const {
    if (!fits && on_refusal) on_refusal();
    return fits;
  }

  Stream stream() const { return current_stream(card.device); }
  Tensor empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  // As Backend::upload. LibTorch's allocators reuse the pinned buffer and the card's.
  Tensor upload(const Tensor& host) const;
  Tensor upload_bytes(std::span<const std::byte> bytes, at::ScalarType type = at::kByte) const;

  // As a vector of T, which must be a number.
  template <class T>
  Tensor upload(const std::vector<T>& values) const {
    return upload_bytes(std::as_bytes(std::span(values)), c10::CppTypeToScalarType<T>::value);
  }

  // A tensor as a kernel sees it: null if it is undefined.
  template <class T = float>
  T* data(const Tensor& tensor) const {
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, int64_t>) {
      TORCH_INTERNAL_ASSERT(!tensor.defined() ||
                            tensor.scalar_type() == c10::CppTypeToScalarType<T>::value);
    }
    return static_cast<T*>(address(tensor));
  }

 private:
  void* address(const Tensor& tensor) const;
};

// The platform of a real GPU.
Platform platform_of(at::Device device);

// The tensor, detached and contiguous. An undefined one stays undefined.
inline Tensor plain(const Tensor& tensor) {
  return tensor.defined() ? tensor.detach().contiguous() : tensor;
}

}  // namespace samestep::cuda
