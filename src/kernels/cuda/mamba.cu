#include "kernels/cuda/mamba.h"

#include "kernels/cuda/nonlinearities.cuh"
#include "kernels/cuda/state_line.cuh"

namespace samestep::cuda {
namespace {

// MambaShape's functions are the host's.
struct Sizes {
  explicit Sizes(const MambaShape& shape)
      : inner(shape.inner()),
        channels(shape.channels()),
        width(shape.width()),
        heads_in_group(shape.heads / shape.groups),
        window(shape.window_values()),
        slot(shape.slot_values()) {}

  int inner, channels, width, heads_in_group;
  int64_t window, slot;
};

// A line is the state of one of a head's channels.
template <int kPasses>
__global__ void __launch_bounds__(kLineThreads) scan_kernel(MambaStep args, Sizes sizes) {
  wait_for_earlier_kernels();
  const LinePlace line(sizes.inner, args.shape.state);
  const int channel = line.index;
  const int head = channel / static_cast<int>(args.shape.head_dim);
  const int64_t in_slot = sizes.window + channel * args.shape.state;
  const Trunk trunk = args.trunks[blockIdx.x];
  Line<kPasses> state;
  if (trunk.from_slot != kNoState)
    state = {args.store + trunk.from_slot * sizes.slot + in_slot, line.size};
  const float rate = -expf(args.a_log[head]);
  const float dt_bias = args.dt_bias[head];
  const float skip = args.skip[head];
  for (int64_t row = trunk.row; row < trunk.row + trunk.rows; ++row) {
    const uint16_t* projected = args.projected + row * sizes.width;
    const float* convolved = args.scratch + row * sizes.channels;
    const float* b = convolved + sizes.inner + head / sizes.heads_in_group * args.shape.state;
    const float* c = b + args.shape.groups * args.shape.state;
    const float gate = widen(projected[channel]);
    const float x = convolved[channel];
    const float step = softplus(widen(projected[sizes.inner + sizes.channels + head]) + dt_bias);
    const Line<kPasses> into(b, line.size);
    const Line<kPasses> out_of(c, line.size);
    state.update(expf(step * rate), step * x, into);
    const float y = state.dot(out_of);
    if (line.writes) args.out[row * sizes.inner + channel] = fmaf(skip, x, y) * silu(gate);
  }
  if (trunk.to_slot != kNoState)
    state.save(args.store + trunk.to_slot * sizes.slot + in_slot, line.size);
}

}  // namespace

bool supports(const MambaShape& shape) {
  return shape.state <= kLongestLine && shape.taps <= kMostTaps;
}

void mamba_step(const MambaStep& args, Stream stream) {
  const MambaShape& shape = args.shape;
  convolve({shape.convolution(), args.trunk_count, args.trunks, args.projected + shape.inner(),
            shape.width(), args.taps, args.conv_bias, args.store, args.scratch},
           stream);
  launch_early(is_short_line(shape.state) ? scan_kernel<kMostPasses / 2> : scan_kernel<kMostPasses>,
               grid_of_lines(args.trunk_count, shape.inner()), kLineThreads, 0, stream, args,
               Sizes(shape));
}

}  // namespace samestep::cuda
