#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>

#include <cfloat>
#include <cmath>

#include "kernel_sets.h"
#include "ops/backend.h"

// The kernels' 8-bit formats, against torch's float8 types and the formats' definitions.
namespace samestep {
namespace {

constexpr std::array kFormats{WeightFormat::kBlockFp8, WeightFormat::kMxFp8};

// All but the two NaNs.
Tensor every_code() {
  const Tensor codes = at::arange(256, at::kByte);
  return codes.masked_select(codes.bitwise_and(0x7f).ne(0x7f));
}

Tensor decode(const Tensor& codes) { return codes.view(at::kFloat8_e4m3fn).to(at::kFloat); }

// Every value that has a code, every tie between two, and the floats on each side of the ties.
Tensor boundaries() {
  const Tensor values = std::get<0>(decode(every_code()).sort());
  const Tensor ties = values.slice(0, 1).add(values.slice(0, 0, -1)).div(2);
  return at::cat({values, ties, ties.nextafter(ties.add(1)), ties.nextafter(ties.sub(1))});
}

double scale_of(const Tensor& block, WeightFormat format) {
  const auto peak = block.abs().max().item<float>();
  if (format == WeightFormat::kBlockFp8) return std::max(peak, 1e-10F) / 448;
  double scale = 0x1p-127;
  while (448 * scale < peak) scale *= 2;
  return scale;
}

// A block at a time. Returns the real values.
Tensor expect_encoding(const Tensor& matrix, ScaleBlock size, WeightFormat format,
                       const Quantised* actual) {
  Tensor real = matrix.clone();
  for (int64_t row = 0; row < matrix.size(0); row += size.outputs) {
    for (int64_t column = 0; column < matrix.size(1); column += size.inputs) {
      const auto part = [&](const Tensor& of) {
        return of.slice(0, row, row + size.outputs).slice(1, column, column + size.inputs);
      };
      const double scale = scale_of(part(matrix), format);
      const Tensor codes = part(matrix)
                               .to(at::kDouble)
                               .div(scale)
                               .to(at::kFloat)
                               .clamp(-448, 448)
                               .to(at::kFloat8_e4m3fn);
      part(real).copy_(codes.to(at::kDouble).mul(scale));
      if (actual == nullptr) continue;
      EXPECT_TRUE(part(actual->codes.view(at::kByte)).equal(codes.view(at::kByte)))
          << row << ", " << column;
      const Tensor scales =
          actual->scales.slice(0, row, row + size.outputs).select(1, column / size.inputs);
      const double stored = format == WeightFormat::kMxFp8 ? 127 + std::log2(scale) : scale;
      EXPECT_TRUE(scales.eq(stored).all().item<bool>()) << row << ", " << column;
    }
  }
  return real;
}

class EightBits : public testing::TestWithParam<std::string> {
 protected:
  Quantised expect_weights(const Tensor& matrix, WeightFormat format) const {
    Quantised actual = ops->quantise(matrix, format);
    expect_encoding(matrix, scale_block(format), format, &actual);
    return actual;
  }

  Tensor linear(const Tensor& x, const Quantised& matrix) const {
    const c10::NoGradGuard no_gradients;
    Weight weight;
    ops->pack(matrix, weight);
    return ops->linear(x, weight, nullptr, {});
  }

  const std::shared_ptr<const Backend> ops = named_backend(GetParam(), Precision::kBfloat16);
};

TEST_P(EightBits, EveryCodeAndEveryTieIsEncodedAsTorchEncodesIt) {
  const Tensor values = boundaries().unsqueeze(1);
  const Tensor matrix = at::cat({values, at::full(values.sizes(), 448.0F)}, 1);  // So scales are 1.
  for (const WeightFormat format : kFormats) {
    const Tensor codes = expect_weights(matrix, format).codes.view(at::kByte).select(1, 0);
    EXPECT_EQ(codes.bincount().count_nonzero().item<int64_t>(), 254);
  }
}

TEST_P(EightBits, ZeroTinyHugeAndRaggedBlocks) {
  Dice dice(0);
  const Tensor values = random_tensor(dice, {131, 150});
  for (const WeightFormat format : kFormats) {
    for (const double size :
         {0.0, 1e-44, 1e-39, 4e-36, 1e-20, 1e-10, 0.02, 1e30, double{FLT_MAX}}) {
      SCOPED_TRACE(size);
      expect_weights(values.to(at::kDouble).mul(size).to(at::kFloat), format);
    }
  }
}

TEST_P(EightBits, AnMxScaleRisesJustPastWhatWouldClip) {
  const Tensor peaks =
      at::arange(-135, 120, at::kDouble).exp2().mul(448).to(at::kFloat).unsqueeze(1);
  const Tensor above = peaks.nextafter(peaks.mul(1.01));
  const Tensor scales = expect_weights(at::cat({peaks, above}), WeightFormat::kMxFp8).scales;
  EXPECT_EQ(scales[135].item<int>(), 127);
  EXPECT_EQ(scales[255 + 135].item<int>(), 128);
}

TEST_P(EightBits, EveryCodeIsDecodedAsTorchDecodesIt) {
  const Tensor values = decode(every_code());
  for (const WeightFormat format : kFormats) {
    Quantised matrix = Quantised::empty({254, 1}, format);
    matrix.codes.view(at::kByte).copy_(every_code().unsqueeze(1));
    matrix.scales.fill_(format == WeightFormat::kMxFp8 ? 125 : 0.25);
    for (const int64_t rows : {1, 40}) {  // Decoded in registers, and through a buffer.
      const Tensor y = linear(at::full({rows, 1}, 448.0F), matrix);
      EXPECT_TRUE(y.equal(values.mul(112).expand({rows, -1})));
    }
    Weight weight;
    ops->pack(matrix, weight);
    EXPECT_TRUE(ops->unpack(weight).flatten().equal(values.div(4)));
    EXPECT_EQ(weight.values.element_size(), 1);
  }
}

TEST_P(EightBits, ActivationsAreQuantisedByTokenAndBlock) {
  Dice dice(1);
  const Tensor sizes = at::cat({at::full({1}, 0.0F), at::arange(-60, 61, 8, at::kFloat).exp2()});
  const Tensor x = random_tensor(dice, {sizes.numel(), 200}).mul(sizes.unsqueeze(1));
  x.slice(1, 128).mul_(1e-3);
  for (const WeightFormat format : kFormats) {
    const Tensor expected = expect_encoding(x, {1, scale_block(format).inputs}, format, nullptr);
    Quantised identity = Quantised::empty({200, 200}, format);
    identity.codes.copy_(at::eye(200));
    identity.scales.fill_(format == WeightFormat::kMxFp8 ? 127 : 1);
    EXPECT_TRUE(linear(x, identity).equal(expected));
  }
}

TEST_P(EightBits, ANanActivationShows) {
  for (const WeightFormat format : kFormats) {
    const Tensor x = at::full({1, 40}, 1.0F);
    const Quantised matrix = ops->quantise(x, format);
    x[0][35].fill_(NAN);
    EXPECT_TRUE(linear(x, matrix).isnan().item<bool>());
  }
}

SAMESTEP_FOR_EACH_KERNEL_SET(EightBits);

}  // namespace
}  // namespace samestep
