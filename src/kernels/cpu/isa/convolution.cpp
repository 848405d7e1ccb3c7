#include <algorithm>

#include "core/types.h"
#include "kernels/cpu/isa/activations.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/threads.h"

// A recurrent layer's causal depthwise convolution, and the SiLU after it.
namespace samestep::cpu::SAMESTEP_ISA {
namespace {

constexpr int64_t kTaskChannels = 256;

// A trunk, or a branch with the trunk that it follows.
struct Stretch {
  int64_t row;
  int64_t rows;
  int64_t trunk_row = 0;
  int64_t trunk_rows = 0;

  // The batch's row at `index`, which may reach back. Negative if it lies before the tree.
  int64_t row_at(int64_t index) const {
    if (index >= 0) return row + index;
    return trunk_rows + index + (trunk_rows + index >= 0 ? trunk_row : 0);
  }
};

template <class Body>
void for_each_stretch(const SequenceTree& tree, const Body& body) {
  body(Stretch{tree.row, tree.trunk_rows});
  int64_t row = tree.row + tree.trunk_rows;
  for (const int64_t rows : tree.branch_rows) {
    body(Stretch{row, rows, tree.row, tree.trunk_rows});
    row += rows;
  }
}

// One task's share of the channels of one tree.
class Channels {
 public:
  Channels(const Convolution& layer, const SequenceTree& tree, int64_t part)
      : layer_(layer),
        shape_(layer.shape),
        first_(part * kTaskChannels),
        window_(slot(tree.from_slot)) {}

  template <class Body>
  SAMESTEP_INLINE void for_each(const Body& body) const {
    for_each_vector(std::min(kTaskChannels, shape_.channels - first_),
                    [&](int64_t at, int64_t n) { body(first_ + at, n); });
  }

  SAMESTEP_INLINE Vec input(int64_t row, int64_t channel, int64_t n) const {
    if (row >= 0) return load(layer_.inputs + row * layer_.input_stride + channel, n);
    if (window_ == nullptr) return {0};
    return load(window_ + (shape_.taps - 1 + row) * shape_.channels + channel, n);
  }

  SAMESTEP_INLINE Vec weight(int64_t tap, int64_t channel, int64_t n) const {
    return load(layer_.taps + tap * shape_.channels + channel, n);
  }

  int64_t source(const Stretch& stretch, int64_t index, int64_t tap) const {
    return stretch.row_at(index + tap + 1 - shape_.taps);
  }

  SAMESTEP_INLINE Vec convolve(const Stretch& stretch, int64_t index, int64_t channel,
                               int64_t n) const {
    Vec sum = layer_.bias != nullptr ? load(layer_.bias + channel, n) : Vec(0);
    for (int64_t tap = 0; tap < shape_.taps; ++tap) {
      sum = fma(input(source(stretch, index, tap), channel, n), weight(tap, channel, n), sum);
    }
    return sum;
  }

  // Oldest row first, so that a window can slide in place.
  void save_window(const SequenceTree& tree) const {
    float* to = slot(tree.to_slot);
    for (int64_t tap = 0; to != nullptr && tap + 1 < shape_.taps; ++tap) {
      const int64_t row = source({tree.row, tree.trunk_rows}, tree.trunk_rows, tap);
      for_each([&](int64_t channel, int64_t n) {
        store(input(row, channel, n), to + tap * shape_.channels + channel, n);
      });
    }
  }

 private:
  float* slot(int64_t index) const {
    return index == kNoState ? nullptr : layer_.store + index * shape_.slot_values;
  }

  const Convolution& layer_;
  ConvolutionShape shape_;
  int64_t first_;
  const float* window_;
};

void forward(const Convolution& layer) {
  const int64_t width = layer.shape.channels;
  const int64_t parts = ceil_div(width, kTaskChannels);
  run_tasks(std::ssize(layer.layout) * parts, [&](int64_t task) {
    const SequenceTree& tree = layer.layout[task / parts];
    const Channels channels(layer, tree, task % parts);
    for_each_stretch(tree, [&](const Stretch& stretch) {
      for (int64_t i = 0; i < stretch.rows; ++i) {
        channels.for_each([&](int64_t channel, int64_t n) {
          const Vec sum = channels.convolve(stretch, i, channel, n);
          store(sum * sigmoid(sum), layer.out + (stretch.row + i) * width + channel, n);
        });
      }
    });
    channels.save_window(tree);
  });
}

// Rows ascend, so a row's gradient is zeroed here before any later row adds to it.
void differentiate_row(const Convolution& layer, const ConvolutionGradient& d,
                       const Channels& channels, const Stretch& stretch, int64_t index) {
  const ConvolutionShape& shape = layer.shape;
  const int64_t row = stretch.row + index;
  channels.for_each([&](int64_t channel, int64_t n) {
    const auto add = [n](Vec term, float* to) { store(load(to, n) + term, to, n); };
    float* d_inputs = d.inputs + channel;
    const Vec d_sum = gated_silu_gradient(channels.convolve(stretch, index, channel, n), Vec(1),
                                          load(d.out + row * shape.channels + channel, n))
                          .gate;
    store(Vec(0), d_inputs + row * layer.input_stride, n);
    add(d_sum, d.weights + shape.window_values() + shape.channels + channel);
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      const int64_t source = channels.source(stretch, index, tap);
      if (source < 0) continue;
      add(d_sum * channels.input(source, channel, n), d.weights + tap * shape.channels + channel);
      add(d_sum * channels.weight(tap, channel, n), d_inputs + source * layer.input_stride);
    }
  });
}

void backward(const Convolution& layer, const ConvolutionGradient& d) {
  const ConvolutionShape& shape = layer.shape;
  std::fill_n(d.weights, (shape.taps + 1) * shape.channels, 0.0F);
  run_tasks(ceil_div(shape.channels, kTaskChannels), [&](int64_t part) {
    for (const SequenceTree& tree : layer.layout) {
      const Channels channels(layer, tree, part);
      for_each_stretch(tree, [&](const Stretch& stretch) {
        for (int64_t i = 0; i < stretch.rows; ++i)
          differentiate_row(layer, d, channels, stretch, i);
      });
    }
  });
}

}  // namespace

extern const ConvolutionKernels kConvolution{forward, backward};

}  // namespace samestep::cpu::SAMESTEP_ISA
