// For null_backend.py: a backend whose collectives return at once.
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

using at::Tensor;
using Sizes = std::vector<int64_t>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct NullBackend final : c10d::Backend {
  NullBackend() : Backend(0, 1) {}

  const std::string getBackendName() const override { return "null"; }
  WorkPtr allreduce(std::vector<Tensor>&, const c10d::AllreduceOptions&) override { return {}; }
  WorkPtr _allgather_base(Tensor&, Tensor&, const c10d::AllgatherOptions&) override { return {}; }
  WorkPtr _reduce_scatter_base(Tensor&, Tensor&, const c10d::ReduceScatterOptions&) override {
    return {};
  }
  WorkPtr alltoall_base(Tensor&, Tensor&, Sizes&, Sizes&, const c10d::AllToAllOptions&) override {
    return {};
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("create", [](const pybind11::args&) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<NullBackend>();
  });
}
