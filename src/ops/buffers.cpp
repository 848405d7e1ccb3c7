#include "ops/buffers.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <list>
#include <memory>
#include <mutex>
#include <new>

#include "core/types.h"

namespace samestep {
namespace {

// Blocks are mapped directly, because malloc keeps, and fragments, much of what it is given back.
class Block {
 public:
  explicit Block(int64_t size)
      : size_(size),
        data_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(data_, size, MADV_HUGEPAGE);
#endif
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(data_, size_); }

  int64_t size() const { return size_; }
  void* data() const { return data_; }

 private:
  int64_t size_;
  void* data_;
};

// Idle blocks are dropped, oldest first, to keep the total near the most that was ever in use.
class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static Pool* const kPool = new Pool();  // Never destroyed: tensors may outlive main.
    return *kPool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Block* block = take(size_class(static_cast<int64_t>(bytes))).release();
    const auto give_back = [](void* held) { instance().keep(static_cast<Block*>(held)); };
    return {block->data(), block, give_back, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release_idle() {
    const std::scoped_lock lock(mutex_);
    idle_.clear();
    idle_bytes_ = 0;
    peak_ = in_use_;
  }

 private:
  // Eight sizes to an octave, so that batches of slightly different lengths share blocks.
  static int64_t size_class(int64_t bytes) {
    constexpr int64_t kPage = 4096;
    const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
    return round_up(std::max(bytes, kPage), std::max(octave / 8, kPage));
  }

  std::unique_ptr<Block> take(int64_t size) {
    const std::scoped_lock lock(mutex_);
    auto block = reuse(size);
    if (!block) {
      const int64_t limit = recycled_bytes_limit(std::max(peak_, in_use_ + size));
      while (!idle_.empty() && in_use_ + idle_bytes_ + size > limit) {
        idle_bytes_ -= idle_.back()->size();
        idle_.pop_back();
      }
      block = std::make_unique<Block>(size);
    }
    in_use_ += block->size();
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  // The most recently freed block that fits, as it is the likeliest to be in cache.
  std::unique_ptr<Block> reuse(int64_t size) {
    const auto found = std::ranges::find_if(idle_, [&](const auto& block) {
      return block->size() >= size && block->size() <= size + size / 4;
    });
    if (found == idle_.end()) return nullptr;
    auto block = std::move(*found);
    idle_.erase(found);
    idle_bytes_ -= block->size();
    return block;
  }

  void keep(Block* block) {
    const std::scoped_lock lock(mutex_);
    in_use_ -= block->size();
    idle_bytes_ += block->size();
    idle_.emplace_front(block);
  }

  std::mutex mutex_;
  std::list<std::unique_ptr<Block>> idle_;
  int64_t idle_bytes_ = 0;
  int64_t in_use_ = 0;
  int64_t peak_ = 0;
};

class Arena final : public c10::Allocator {
 public:
  static Arena& instance() {
    static Arena* const kArena = new Arena();  // Never destroyed, like the pool.
    return *kArena;
  }

  c10::DataPtr allocate(size_t bytes) override {
    constexpr int64_t kBlockBytes = 64 << 20;
    constexpr int64_t kCacheLine = 64;
    const int64_t size = round_up(static_cast<int64_t>(bytes), kCacheLine);
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Block> block = current_.lock();
    if (!block || used_ + size > block->size()) {
      current_ = block = std::make_shared<Block>(std::max(size, kBlockBytes));
      used_ = 0;
    }
    void* data = static_cast<std::byte*>(block->data()) + std::exchange(used_, used_ + size);
    const auto release = [](void* held) { delete static_cast<Lease*>(held); };
    return {data, new Lease{std::move(block), data, size}, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // Its whole pages go back to the system with it, though the block may live on.
  struct Lease {
    ~Lease() {
      const auto page = static_cast<size_t>(getpagesize());
      auto bytes = static_cast<size_t>(size);
      if (std::align(page, page, data, bytes) != nullptr)
        madvise(data, bytes / page * page, MADV_DONTNEED);
    }

    std::shared_ptr<Block> block;
    void* data;
    int64_t size;
  };

  std::mutex mutex_;
  std::weak_ptr<Block> current_;
  int64_t used_ = 0;
};

at::Tensor tensor_from(c10::Allocator& allocator, at::IntArrayRef shape, at::ScalarType type) {
  if (C10_ASAN_ENABLED) return at::zeros(shape, type);  // It guards only what malloc gives.
  return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

}  // namespace

at::Tensor recycled_tensor(at::IntArrayRef shape, at::ScalarType type) {
  return tensor_from(Pool::instance(), shape, type);
}

at::Tensor recycled_on(at::Device device, at::IntArrayRef shape, at::ScalarType type) {
  return device.is_cpu() ? recycled_tensor(shape, type)
                         : at::empty(shape, at::device(device).dtype(type));
}

at::Tensor recycled_beside(const at::Tensor& like, at::IntArrayRef shape, at::ScalarType type) {
  return recycled_on(like.device(), shape, type);
}

at::Tensor recycled_as(const at::Tensor& values, at::ScalarType type) {
  if (values.scalar_type() == type && values.is_contiguous()) return values.detach();
  return recycled_beside(values, values.sizes(), type).copy_(values.detach());
}

void release_recycled_memory() { Pool::instance().release_idle(); }

void release_storage(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap({nullptr, tensor.device()});
}

void reclaim_storage(const at::Tensor& tensor) {
  if (has_storage(tensor)) return;
  const c10::Storage& storage = tensor.storage();
  const c10::DeviceGuard on_device(tensor.device());
  c10::Allocator* allocator = tensor.is_cpu() ? &Pool::instance() : storage.allocator();
  storage.set_data_ptr_noswap(allocator->allocate(storage.nbytes()));
  if (!tensor.is_contiguous()) whole_storage(tensor).zero_();
}

at::Tensor whole_storage(const at::Tensor& tensor) {
  const auto values = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return tensor.variable_data().as_strided({values}, {1}, 0);
}

at::Tensor lasting_tensor(at::IntArrayRef shape, at::ScalarType type) {
  return tensor_from(Arena::instance(), shape, type);
}

at::Tensor lasting_on(at::Device device, at::IntArrayRef shape, at::ScalarType type) {
  return device.is_cpu() ? lasting_tensor(shape, type)
                         : at::zeros(shape, at::device(device).dtype(type));
}

}  // namespace samestep
