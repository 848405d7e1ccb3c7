#include "model/files/mxfp4.h"

#include <ATen/ops/empty.h>

#include <array>
#include <cmath>

namespace samestep::mxfp4 {
namespace {

constexpr std::array<float, 16> kValues{0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                        -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

std::vector<uint8_t> read_bytes(const TensorFiles& files, const std::string& name, int64_t index) {
  const TensorInfo& info = *files.find(name);
  std::vector<uint8_t> bytes(info.byte_size() / info.shape[0]);
  files.read(name, index * std::ssize(bytes), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace

Tensor read_matrix(const TensorFiles& files, const std::string& name, int64_t index) {
  const std::vector<uint8_t> codes = read_bytes(files, name + kCodes, index);
  const std::vector<uint8_t> scales = read_bytes(files, name + kScales, index);
  const std::vector<int64_t>& shape = files.find(name + kScales)->shape;
  Tensor matrix = at::empty({shape[1], shape[2] * kBlock}, at::kFloat);
  float* next = matrix.data_ptr<float>();
  for (size_t block = 0; block < scales.size(); ++block) {
    const float scale = scales[block] == 255 ? NAN : std::ldexp(1.0F, scales[block] - 127);
    for (const uint8_t pair : std::span(codes).subspan(block * kBlock / 2, kBlock / 2)) {
      *next++ = kValues[pair & 15] * scale;
      *next++ = kValues[pair >> 4] * scale;
    }
  }
  return matrix;
}

}  // namespace samestep::mxfp4
