#pragma once

#include "ops/cuda/paths.h"
#include "ops/cuda/platform.h"
#include "ops/decode_buffers.h"

namespace samestep::cuda {

// As DecodesInBuffers::new_decode_buffers.
std::unique_ptr<DecodeBuffers> make_decode_buffers(const Platform& platform, Paths paths,
                                                   const DecodeLimits& limits);

}  // namespace samestep::cuda
