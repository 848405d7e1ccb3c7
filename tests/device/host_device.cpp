#include "host_device.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <new>
#include <set>

namespace samestep::host_device {
namespace {

using at::Tensor;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr uintptr_t kSeal = uintptr_t{1} << 54;  // No process has such addresses mapped.
constexpr size_t kAlignment = 256;

std::atomic<int64_t> launches;
std::atomic<int64_t> synchronisations;
std::atomic<int64_t> allocated_bytes;
std::atomic<int64_t> tf32_products;
std::atomic<int64_t> transfers;
std::atomic<int64_t> unrepeatable;
std::atomic<const void*> last_transferred;
std::atomic<int64_t> peak_bytes;
std::atomic<uintptr_t> seal;
std::atomic<int64_t> memory_bytes = kMemoryBytes;
Observer* current_observer = nullptr;

// NOLINTBEGIN(performance-no-int-to-ptr)
void* sealed(void* data) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) | seal);
}
void* unsealed(const void* data) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) & ~kSeal);
}
// NOLINTEND(performance-no-int-to-ptr)

class Block {
 public:
  explicit Block(size_t bytes)
      : bytes_(static_cast<int64_t>(bytes)),
        data_(operator new(bytes, std::align_val_t(kAlignment))) {
    std::memset(data_, 0xff, bytes);  // NaN, for whoever reads it before writing.
    peak_bytes = std::max<int64_t>(peak_bytes, allocated_bytes += bytes_);
    if (current_observer != nullptr) current_observer->allocated(data_, bytes_);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    if (current_observer != nullptr) current_observer->freed(data_);
    allocated_bytes -= bytes_;
    operator delete(data_, std::align_val_t(kAlignment));
  }

  void* data() const { return data_; }

 private:
  int64_t bytes_;
  void* data_;
};

struct Graph {
  std::vector<std::function<void()>> launches;
  std::vector<std::shared_ptr<Block>> pool;
};

thread_local Graph* capturing = nullptr;

void make_host_wait() {
  TORCH_CHECK(capturing == nullptr, "The host cannot wait during a capture.");
  ++synchronisations;
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError,
                     allocated_bytes + static_cast<int64_t>(bytes) <= memory_bytes,
                     "The test device is out of memory.");
    using Held = std::shared_ptr<Block>;
    const Held block = std::make_shared<Block>(bytes);
    if (capturing != nullptr) capturing->pool.push_back(block);
    return {sealed(block->data()), new Held(block),
            [](void* held) { delete static_cast<Held*>(held); }, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(unsealed(to), unsealed(from), bytes);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated_bytes;
    stats.allocated_bytes[0].peak = peak_bytes;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {memory_bytes - allocated_bytes, memory_bytes};
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak_bytes = allocated_bytes.load(); }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  at::Device getDevice() const override { return kDevice; }
  at::Device exchangeDevice(at::Device) const override { return kDevice; }
  void setDevice(at::Device) const override {}
  void uncheckedSetDevice(at::Device) const noexcept override {}
  c10::Stream getStream(at::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  void synchronizeDevice(c10::DeviceIndex) const override { make_host_wait(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> type, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, c10::GetAllocator(kType), kKeys,
                                   c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                     std::optional<at::ScalarType> type, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(type));
}

// Operators resize only their outputs, so nothing is kept.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is torch's.
const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (tensor.numel() != c10::multiply_integers(shape)) {
    impl.set_storage_keep_dtype(at::empty(shape, tensor.options()).storage());
    impl.set_storage_offset(0);
  }
  impl.set_sizes_contiguous(shape);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// The same memory, as a tensor of the CPU's.
Tensor seen_from_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(unsealed(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

// The value, with tensors that have the same addresses and do not keep their memory.
c10::IValue borrowed(const c10::IValue& value) {
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, borrowed(list.get(i)));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  const Tensor& tensor = value.toTensor();
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .strides(tensor.strides())
      .target_device(kDevice)
      .options(tensor.options())
      .make_tensor();
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (capturing != nullptr) {
    TORCH_CHECK(from.device() == to.device(),
                "A captured copy would read the host's memory later.");
    add_to_capture(
        [from = borrowed(from), to = borrowed(to)] { copy(from.toTensor(), to.toTensor(), true); });
    seen_from_host(to).copy_(seen_from_host(from));  // A later operator may take it for indices.
    return to;
  }
  ++launches;
  if (from.device() != to.device() && to.numel() > 0) {
    ++transfers;
    last_transferred = (from.is_cpu() ? to : from).const_data_ptr();
    if (!non_blocking) make_host_wait();
  }
  seen_from_host(to).copy_(seen_from_host(from));
  if (current_observer != nullptr) current_observer->copied(from, to);
  return to;
}

// Their results, or the sizes of those, depend on values that the host must read.
bool makes_host_wait(const std::string& name) {
  static const std::set<std::string> kNames{"aten::_local_scalar_dense",
                                            "aten::nonzero",
                                            "aten::masked_select",
                                            "aten::equal",
                                            "aten::bincount",
                                            "aten::repeat_interleave",
                                            "aten::_unique2",
                                            "aten::unique_consecutive"};
  return kNames.contains(name);
}

bool adds_with_atomics(const std::string& name) {
  return name.starts_with("aten::index_add") || name.starts_with("aten::scatter_add") ||
         name.starts_with("aten::cumsum") || name.starts_with("aten::put");
}

bool may_use_tf32(const std::string& name, const torch::jit::Stack& stack) {
  return (name == "aten::mm" || name == "aten::bmm") && !at::NoTF32Guard::should_disable_tf32() &&
         stack.back().toTensor().scalar_type() == at::kFloat;
}

// One operator, run by its CPU kernel on its operands' own memory.
class Call {
 public:
  explicit Call(const c10::OperatorHandle& op) : op_(op) {}

  void run(torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op_.schema();
    const auto arguments = torch::jit::last(stack, schema.arguments().size()).vec();
    for (auto value = stack.end() - std::ssize(schema.arguments()); value != stack.end(); ++value)
      *value = to_host(*value);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    for (const auto& [tensor, seen] : operands_) {
      if (tensor.numel() > 0 || tensor.sizes() == seen.sizes()) continue;
      seen_from_host(resize(tensor, seen.sizes(), {})).copy_(seen);  // An output that has grown.
    }
    for (auto value = stack.end() - std::ssize(schema.returns()); value != stack.end(); ++value)
      *value = to_device(*value);
    if (current_observer != nullptr)
      current_observer->ran(schema, arguments, torch::jit::last(stack, schema.returns().size()));
  }

 private:
  c10::IValue to_host(const c10::IValue& value, bool is_index = false) {
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isList()) {
      const c10::impl::GenericList list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i)
        list.set(i, to_host(list.get(i), value.isOptionalTensorList()));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) make_host_wait();
    if (!tensor.is_cpu()) return operands_.emplace_back(tensor, seen_from_host(tensor)).second;
    TORCH_CHECK(tensor.dim() == 0 || is_index,
                "Expected all tensors to be on the same device, but ", op_.operator_name(),
                " was given one on the CPU");
    return value;
  }

  c10::IValue to_device(const c10::IValue& value) const {
    if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& tensor : value.toTensorVector())
        list.push_back(to_device(tensor).toTensor());
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (const auto& [tensor, seen] : operands_) {
      if (seen.is_same(result)) return tensor;
    }
    Tensor moved =
        empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
    seen_from_host(moved).copy_(result);
    return moved;
  }

  const c10::OperatorHandle& op_;
  std::vector<std::pair<Tensor, Tensor>> operands_;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// The operator also runs now, on whatever its operands hold, to give its results their shapes.
void capture_operator(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto last_borrowed = [&](size_t count) {
    torch::jit::Stack values = torch::jit::last(stack, count).vec();
    std::ranges::transform(values, values.begin(), borrowed);
    return values;
  };
  const torch::jit::Stack arguments = last_borrowed(op.schema().arguments().size());
  if (op.schema().name() == "aten::index_select") {  // A kernel may have yet to write the indices.
    const Tensor indices = stack.back().toTensor();
    stack.back() = empty(indices.sizes(), indices.scalar_type(), {}, {}, {}, {});
    seen_from_host(stack.back().toTensor()).zero_();
  }
  Call(op).run(stack);
  add_to_capture([op, arguments, results = last_borrowed(op.schema().returns().size())] {
    torch::jit::Stack again = arguments;
    run_on_cpu(op, &again);
    for (size_t i = 0; i < results.size(); ++i)
      seen_from_host(results[i].toTensor()).copy_(seen_from_host(again[i].toTensor()).clone());
  });
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  if (alias != nullptr && !alias->isWrite()) {  // A view, whose kernel reads no value.
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    return;
  }
  if (makes_host_wait(op.schema().name())) make_host_wait();
  if (capturing != nullptr) return capture_operator(op, *stack);
  ++launches;
  if (adds_with_atomics(op.schema().name())) ++unrepeatable;
  if (may_use_tf32(op.schema().name(), *stack)) ++tf32_products;
  Call(op).run(*stack);
}

}  // namespace

Counts counts() {
  return {launches,  synchronisations, allocated_bytes, tf32_products,
          transfers, last_transferred, unrepeatable};
}

void seal_memory() { seal = kSeal; }

void set_memory_bytes(int64_t bytes) { memory_bytes = bytes; }

void set_observer(Observer* observer) { current_observer = observer; }

Observer* observer() { return current_observer; }

std::function<void()> capture(const std::function<void()>& work) {
  const auto graph = std::make_shared<Graph>();
  capturing = graph.get();
  const auto end = c10::make_scope_exit([] { capturing = nullptr; });
  work();
  return [graph] {
    for (const auto& launch : graph->launches) launch();
  };
}

void add_to_capture(std::function<void()> launch) {
  capturing->launches.push_back(std::move(launch));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("host_device");  // Which makes it torch's accelerator.
  c10::SetAllocator(kType, new Allocator());
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace samestep::host_device
