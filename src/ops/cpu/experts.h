#pragma once

#include "kernels/cpu/kernels.h"
#include "ops/backend.h"

// Backend's ops of the same names. The kernels must outlive the backward pass.
namespace samestep::cpu {

Routes route(const Kernels& kernels, const Tensor& logits, const Routing& routing,
             const RouterHints& hints);
Tensor experts(const Kernels& kernels, const Tensor& x, const Routes& routes,
               const ExpertWeights& weights, const ExpertTiles& tiles, const Tensor& residual);

}  // namespace samestep::cpu
