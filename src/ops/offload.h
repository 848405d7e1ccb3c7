#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace samestep {

using at::Tensor;

// Takes tensors off a device while they are not needed. They and their views stay valid, but come
// back at other addresses. On a CPU only those whose contents are lost give up their memory.
class Offload {
 public:
  enum class Contents : uint8_t {
    kKept,      // In the host's pinned memory.
    kConstant,  // Likewise, but copied there only once.
    kLost,      // They come back as zeros.
  };

  // These two skip tensors that are already where they are wanted.
  void move_out(std::span<const Tensor> tensors, Contents contents);
  void bring_back();
  // After constant tensors have been written.
  void forget_copies() { copies_.clear(); }

 private:
  struct Entry {
    Tensor tensor;
    Contents contents;
  };

  std::vector<Entry> out_;
  std::map<const void*, std::vector<Tensor>>
      copies_;  // By storage. Pinning is slow, so they are reused.
};

}  // namespace samestep
