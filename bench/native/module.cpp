#include <ATen/ops/from_blob.h>
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <iostream>

#include "moe/dispatcher.h"
#include "moe/expert_trial.h"
#include "ops/backend.h"
#include "ops/backends.h"
#include "ops/buffers.h"
#include "ops/tuning/look_up.h"
#include "roofline.h"

namespace py = pybind11;

// Single layers on the engine's own ops, for the benchmarks. No array is copied on the way.
namespace samestep::bench {
namespace {

using Array = py::array_t<float, py::array::c_style>;

Tensor as_tensor(const Array& array) {
  const std::vector<int64_t> shape(array.shape(), array.shape() + array.ndim());
  return at::from_blob(const_cast<float*>(array.data()), shape, at::kFloat);
}

Array as_array(const Tensor& tensor) {
  const py::capsule owner(new Tensor(tensor),
                          [](void* held) { delete static_cast<Tensor*>(held); });
  return Array(tensor.sizes().vec(), tensor.data_ptr<float>(), owner);
}

std::shared_ptr<const Backend> checked_backend(Precision precision) {
  const py::gil_scoped_release released;  // The self-check runs autograd.
  return choose_backend(precision);
}

WeightFormat format_named(const std::string& name) {
  for (const WeightFormat format : kWeightFormats) {
    if (name == name_of(format)) return format;
  }
  throw py::value_error(name + " is no weight format");
}

class Layer {
 public:
  explicit Layer(const std::string& format)
      : format_(format_named(format)), ops_(checked_backend(precision_of(format_))) {}
  virtual ~Layer() = default;

  Array forward(const Array& x) const {
    const c10::NoGradGuard no_gradients;
    return as_array(run(as_tensor(x)));
  }

  Array forward_backward(const Array& x, const Array& dy) {
    for (Weight* weight : weights()) {
      if (!weight->gradient.defined()) weight->gradient = lasting_tensor(weight->shape);
    }
    const Tensor input = as_tensor(x).requires_grad_();
    const Tensor y = run(input);
    {
      const py::gil_scoped_release released;  // As autograd demands.
      y.backward(as_tensor(dy));
    }
    return as_array(input.grad());
  }

 protected:
  virtual Tensor run(const Tensor& x) const = 0;
  virtual std::vector<Weight*> weights() = 0;

  Weight pack(const Tensor& master, WeightFormat format) const {
    Weight weight;
    ops_->pack_as(master, format, weight);
    return weight;
  }

  WeightFormat format_;
  std::shared_ptr<const Backend> ops_;
};

class Linear final : public Layer {
 public:
  Linear(const Array& weight, const std::string& format)
      : Layer(format), weight_(pack(as_tensor(weight), format_)) {}

 private:
  Tensor run(const Tensor& x) const override { return ops_->linear(x, weight_, nullptr, {}); }
  std::vector<Weight*> weights() override { return {&weight_}; }

  Weight weight_;
};

class Experts final : public Layer {
 public:
  Experts(const Array& router, const Array& gate_up, const Array& down, int64_t top_k,
          const std::string& format)
      : Layer(format),
        shape_{down.shape(0), down.shape(1), down.shape(2), {top_k, true}},
        router_(pack(as_tensor(router), format_of(ops_->precision()))),
        weights_{Activation::kSwiGlu,
                 pack(as_tensor(gate_up).view({-1, shape_.width, shape_.hidden}), format_),
                 pack(as_tensor(down), format_)},
        tiles_(look_up_tiles(shape_, format_,
                             [](const std::string& line) { std::cerr << line << "\n"; })) {}

 private:
  Tensor run(const Tensor& x) const override {
    const Routes routes = ops_->route(ops_->linear(x, router_, nullptr, {}), shape_.routing, {});
    return ops_->experts(x, routes, weights_, tiles_for(tiles_, shape_, x.size(0)), {});
  }
  std::vector<Weight*> weights() override { return {&router_, &weights_.up, &weights_.down}; }

  ExpertShape shape_;
  Weight router_;
  ExpertWeights weights_;
  TileTable tiles_;
};

// One rank's part in a layer of random experts. Every rank makes every call together.
class Dispatched final : public Layer {
 public:
  Dispatched(const Cluster& cluster, int64_t ranks_per_domain, bool hybrid, const Array& router,
             int64_t width, int64_t top_k)
      : Layer("bfloat16"),
        shape_{router.shape(0), router.shape(1), width, {top_k, true}},
        router_(pack(as_tensor(router), format_)),
        dispatcher_(
            make_dispatcher({hybrid ? DispatcherKind::kHybridEp : DispatcherKind::kAllToAll},
                            *MeshMaker(cluster).mesh(
                                {.expert = cluster.ranks, .ranks_per_domain = ranks_per_domain},
                                {0, cluster.ranks}),
                            ops_, shape_)) {
    ExpertShape held = shape_;
    held.experts /= cluster.ranks;
    weights_ = random_experts(*ops_, held, format_, cluster.rank);
    weights_.first = cluster.rank * held.experts;
    weights_.shares = cluster.ranks;
  }

  std::map<std::string, int64_t> take_traffic() const {
    const Traffic traffic = dispatcher_->take_traffic();
    return {{"rows", traffic.cross_domain_rows}, {"bytes", traffic.cross_domain_bytes}};
  }

 private:
  Tensor run(const Tensor& x) const override {
    const Routes routes = ops_->route(ops_->linear(x, router_, nullptr, {}), shape_.routing, {});
    const auto run_experts = [&](const Tensor& rows, const Routes& held) {
      return ops_->experts(rows, held, weights_, {}, {});
    };
    return dispatcher_->run({x, routes, run_experts, format_, x.size(0)});
  }
  std::vector<Weight*> weights() override { return {&router_, &weights_.up, &weights_.down}; }

  ExpertShape shape_;
  Weight router_;
  std::shared_ptr<Dispatcher> dispatcher_;
  ExpertWeights weights_{};
};

}  // namespace
}  // namespace samestep::bench

PYBIND11_MODULE(_bench, module) {
  using namespace samestep::bench;
  py::class_<Layer>(module, "Layer")
      .def("forward", &Layer::forward)
      .def("forward_backward", &Layer::forward_backward);
  py::class_<Linear, Layer>(module, "Linear").def(py::init<const Array&, const std::string&>());
  py::class_<Experts, Layer>(module, "Experts")
      .def(py::init<const Array&, const Array&, const Array&, int64_t, const std::string&>());
  using samestep::Cluster;
  py::class_<Cluster>(module, "Cluster")
      .def(py::init<int64_t, int64_t, int64_t, decltype(Cluster::make_groups)>());
  py::class_<Dispatched, Layer>(module, "Dispatched")
      .def(py::init<const Cluster&, int64_t, bool, const Array&, int64_t, int64_t>())
      .def("take_traffic", &Dispatched::take_traffic);
  module.def("peak_flops", peak_flops);
  module.def("fma_peak_flops", fma_peak_flops);
  module.def("memory_bandwidth", memory_bandwidth);
}
