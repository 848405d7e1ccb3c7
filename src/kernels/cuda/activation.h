#pragma once

#include <cstdint>

#include "kernels/arguments.h"
#include "kernels/cuda/buckets.h"
#include "kernels/cuda/stream.h"

// Gates, soft caps, and the activation's backward pass. Its forward pass is the end of a product.
namespace samestep::cuda {

// For experts, `d_inner` is the gradient of a row before its share is applied.
struct ExpertShares {
  Buckets buckets = {};
  const float* shares = nullptr;  // Of each choice.
  float* d_shares = nullptr;      // Written for the choices that have rows.
  uint16_t* weighted = nullptr;   // [rows, width]: each activated row times its share.
};

// The matrices are in BF16.
struct ActivationGradient {
  Activation activation = Activation::kSwiGlu;
  int64_t rows = 0;
  int width = 0;                             // After the activation.
  const uint16_t* preactivations = nullptr;  // [rows, first_projections * width], gates first.
  const uint16_t* d_inner = nullptr;         // [rows, width]
  uint16_t* d_sums = nullptr;                // As the preactivations.
  ExpertShares experts = {};
};

void activate_backward(const ActivationGradient& args, Stream stream);

// As Backend::gate, in BF16.
struct GatedRows {
  Gate kind = Gate::kSigmoid;
  int64_t rows = 0;
  int width = 0;
  bool is_by_row = false;  // A row has one logit.
  const uint16_t* x = nullptr;
  const uint16_t* logits = nullptr;
  uint16_t* y = nullptr;
};

void gate(const GatedRows& args, Stream stream);

// Writes cap tanh(logits / cap), or if `dy` is not null the logits' gradient.
struct SoftCap {
  int64_t values = 0;
  float cap = 1;
  const float* logits = nullptr;
  const float* dy = nullptr;
  float* out = nullptr;
};

void soft_cap(const SoftCap& args, Stream stream);

}  // namespace samestep::cuda
