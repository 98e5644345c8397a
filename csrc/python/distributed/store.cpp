#include <pybind11/chrono.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "distributed/bootstrap/job_secret.h"
#include "distributed/bootstrap/rendezvous.h"
#include "distributed/bootstrap/store_frames.h"
#include "python/bindings.h"
#include "util/error.h"

namespace npu::python {
namespace {

using hccl::AuthenticatedStore;
using hccl::SpareConnections;
using hccl::TreeExchange;
using AnyStore = c10::intrusive_ptr<c10d::Store>;

// The secret is any object, because pybind11 would print one that it cannot convert.
auto authenticate(const AnyStore& store, const py::object& secret) {
  auto bytes = py::module_::import("os").attr("fsencode")(secret).cast<std::string>();
  if (bytes.empty()) throw py::value_error("The secret of an AuthenticatedStore cannot be empty.");
  return c10::make_intrusive<AuthenticatedStore>(store, std::move(bytes));
}

auto fresh_store(const AnyStore& store, const std::string& name, int rank,
                 const std::vector<int>& global_ranks, std::chrono::milliseconds timeout) {
  hccl::Rendezvous rendezvous(store, name, rank, global_ranks, timeout);
  rendezvous.meet();
  return rendezvous.fresh_store();
}

// One rank's part in Rendezvous::meet, for a thread that plays many.
auto make_exchange(const AnyStore& store, int rank, int size) {
  if (rank < 0 || rank >= size) throw py::value_error("The rank must be from 0 to size - 1.");
  return std::make_unique<TreeExchange>(hccl::with_job_secret(store)->part("hccl"), rank, size);
}

std::string store_host(const AnyStore& store) {
  const AnyStore root = hccl::root_store(store);
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(root.get());
  return tcp != nullptr ? tcp->getHost() : "";
}

}  // namespace

void bind_store(py::module_& module) {
  hccl::install_frame_filter();
  const auto store = py::arg("store").none(false);
  // A store that is written in Python lives only as long as its Python object.
  py::class_<AuthenticatedStore, c10d::Store, c10::intrusive_ptr<AuthenticatedStore>>(
      module, "AuthenticatedStore")
      .def(py::init(&authenticate), store, py::arg("secret"), py::keep_alive<1, 2>());
  module.def("_with_job_secret", hccl::with_job_secret, store, py::keep_alive<0, 1>());
  module.def("_fresh_store", fresh_store, WithoutGil());
  py::class_<TreeExchange>(module, "_TreeExchange", py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&make_exchange), store, py::arg("rank"), py::arg("size"),
           py::keep_alive<1, 2>())
      .def("advance", &TreeExchange::advance, WithoutGil())
      .def_property_readonly("token", [](const TreeExchange& self) { return self.result().token; });
  py::class_<SpareConnections, std::shared_ptr<SpareConnections>>(module, "_SpareConnections")
      .def_static("of", SpareConnections::of, store)
      .def_static("clone", SpareConnections::clone, store, WithoutGil());
  module.def("_store_host", store_host, store);
}

}  // namespace npu::python
