#include "ops/offload.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <bit>
#include <utility>

#include "ops/buffers.h"

// Copies and frees follow the device's one stream, so the host waits for none of them.
namespace samestep {
namespace {

// torch rounds each pinned allocation up to a power of two, so all but the last piece are one.
std::vector<Tensor> host_pieces_for(const Tensor& values) {
  const c10::DeviceGuard on_device(values.device());  // Or pinning may open a context on card 0.
  std::vector<Tensor> pieces;
  for (int64_t left = values.numel(); left > 0; left -= pieces.back().numel()) {
    const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(left)));
    pieces.push_back(at::empty({left > values.numel() / 16 ? power : left},
                               at::dtype(values.dtype()).pinned_memory(values.is_cuda())));
  }
  return pieces;
}

template <class Visit>
void for_each_piece(const Tensor& tensor, const std::vector<Tensor>& pieces, const Visit& visit) {
  const Tensor values = whole_storage(tensor);
  for (int64_t at = 0; const Tensor& piece : pieces)
    visit(values.narrow(0, std::exchange(at, at + piece.numel()), piece.numel()), piece);
}

}  // namespace

void Offload::move_out(std::span<const Tensor> tensors, Contents contents) {
  for (const Tensor& tensor : tensors) {
    if (!has_storage(tensor) || (tensor.is_cpu() && contents != Contents::kLost)) continue;
    if (contents != Contents::kLost) {
      std::vector<Tensor>& pieces = copies_[tensor.storage().unsafeGetStorageImpl()];
      const bool is_new = pieces.empty();
      if (is_new) pieces = host_pieces_for(whole_storage(tensor));
      if (is_new || contents == Contents::kKept) {
        for_each_piece(tensor, pieces, [](const Tensor& part, const Tensor& piece) {
          piece.copy_(part, /*non_blocking=*/true);
        });
      }
    }
    release_storage(tensor);
    out_.push_back({tensor, contents});
  }
}

void Offload::bring_back() {
  for (const auto& [tensor, contents] : out_) {
    reclaim_storage(tensor);
    if (contents == Contents::kLost) {
      whole_storage(tensor).zero_();
    } else {
      for_each_piece(tensor, copies_.at(tensor.storage().unsafeGetStorageImpl()),
                     [](const Tensor& part, const Tensor& piece) {
                       part.copy_(piece, /*non_blocking=*/true);
                     });
    }
  }
  out_.clear();
}

}  // namespace samestep
