#include <pybind11/chrono.h>

#include "distributed/backend/deadline_thread.h"
#include "distributed/backend/process_group.h"
#include "distributed/bootstrap/gloo_network.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using driver::Kind;
using hccl::Options;
using hccl::ProcessGroupHCCL;
using std::chrono::milliseconds;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using namespace pybind11::literals;

void set_op_timeout(Options& self, milliseconds timeout) {
  if (timeout <= milliseconds::zero())
    throw dist_error(Code::kValue, "op_timeout must be at least 1 ms, but is ", timeout.count(),
                     " ms.");
  self.op_timeout = timeout;
}

void bind_options(py::handle scope) {
  const auto copy = [](const Options& self) { return c10::make_intrusive<Options>(self); };
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(scope, "Options")
      .def(py::init<>())
      .def_readwrite("hccl_config", &Options::hccl_config)
      .def_property("op_timeout", &Options::operation_timeout, set_op_timeout)
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("group_id", &Options::group_name)
      .def("__copy__", copy)
      .def("__deepcopy__", [=](const Options& self, const py::dict&) { return copy(self); });
}

void set_watchdog_status(ProcessGroupHCCL& self, int status) {
  constexpr int kRun = 1, kStop = 2;
  if (status != kRun && status != kStop)
    throw dist_error(Code::kValue, "The status must be 1 (run) or 2 (stop), but is ", status, ".");
  self.submitter()->set_paused(status == kStop);
}

void resume(ProcessGroupHCCL& self, int64_t device) {
  const DeviceIndex index = checked_index(device);
  self.group_handle().rebuild();
  self.group_handle().ready()->bind(index);
}

auto create(const StorePtr& store, int rank, int size, const Options& options) {
  const py::gil_scoped_release without_gil;
  return c10::make_intrusive<ProcessGroupHCCL>(store, rank, size, options);
}

auto create_with_timeout(const StorePtr& store, int rank, int size, milliseconds timeout) {
  Options options;
  options.timeout = timeout;
  return create(store, rank, size, options);
}

int64_t p2p_stream(const ProcessGroupHCCL& self, int peer) {
  return std::max(self.submitter()->stream_id(Kind::kSend, peer),
                  self.submitter()->stream_id(Kind::kRecv, peer));
}

int64_t collective_stream(const ProcessGroupHCCL& self) {
  return self.submitter()->stream_id(Kind::kAllReduce, -1);
}

void set_gloo_factory(const py::function& function) {
  hccl::set_gloo_factory([function](const StorePtr& store, int rank, int size, milliseconds timeout,
                                    bool is_one_host) {
    const py::gil_scoped_acquire gil;
    return function(store, rank, size, timeout, is_one_host)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  });
}

}  // namespace

void bind_distributed(py::module_& module) {
  using Self = ProcessGroupHCCL;
  py::class_<Self, c10d::Backend, c10::intrusive_ptr<Self>> group(module, "ProcessGroupHCCL");
  bind_options(group);
  group.def(py::init(&create), "store"_a, "rank"_a, "size"_a, "options"_a)
      .def(py::init(&create_with_timeout), "store"_a, "rank"_a, "size"_a,
           "timeout"_a = kBackendDefaultTimeout)
      .def_property_readonly("options", &Self::options)
      .def(
          "get_hccl_comm", [](Self& self, int64_t) { return self.communicator_handle(); }, "rank"_a,
          WithoutGil())
      .def("get_hccl_comm_name", &Self::communicator_name, "rank"_a, "init_comm"_a = true,
           WithoutGil())
      .def("_set_hccl_comm_name", &Self::set_communicator_name, "name"_a)
      .def(
          "get_coll_stream_id", [](Self& self, c10::Device) { return collective_stream(self); },
          "device"_a, WithoutGil())
      .def(
          "get_p2p_stream_id",
          [](Self& self, c10::Device, int peer, bool) { return p2p_stream(self, peer); },
          "device"_a, "peer"_a, "is_batched"_a, WithoutGil())
      .def(
          "_get_stream_id",
          [](Self& self, bool p2p, int peer) {
            return p2p ? p2p_stream(self, peer) : collective_stream(self);
          },
          "p2p"_a = false, "peer"_a = -1, WithoutGil())
      .def("batch_isend_irecv", &Self::batch_isend_irecv, "op_names"_a, "tensors"_a, "ranks"_a,
           WithoutGil())
      .def("all_gather_into_tensor_uneven", &Self::all_gather_uneven, "output"_a, "input"_a,
           "output_split_sizes"_a = Self::Rows(), "opts"_a = c10d::AllgatherOptions(), WithoutGil())
      .def("reduce_scatter_tensor_uneven", &Self::reduce_scatter_uneven, "output"_a, "input"_a,
           "input_split_sizes"_a = Self::Rows(), "opts"_a = c10d::ReduceScatterOptions(),
           WithoutGil())
      .def("_group_start", &Self::startCoalescing)
      .def(
          "_group_end", [](Self& self) { self.endCoalescing()->wait(); }, WithoutGil())
      .def("_cancel_coalescing", &Self::cancel_coalescing, WithoutGil())
      .def("_set_default_timeout", &Self::setTimeout, "timeout"_a, WithoutGil())
      .def(
          "_add_ephemeral_timeout",
          [](Self& self, milliseconds extra) { self.submitter()->extend_timeout(extra); },
          "timeout"_a, WithoutGil())
      .def("resume_hccl_comm", resume, "device_id"_a, WithoutGil())
      .def(
          "abort_hccl_comm",
          [](Self& self, const std::string& reason) { self.group_handle().disconnect(reason); },
          "reason"_a = "abort_hccl_comm() was called", WithoutGil())
      .def(
          "_rebuild", [](Self& self) { self.group_handle().rebuild(); }, WithoutGil())
      .def(
          "clear_workmeta_list", [](Self& self) { self.submitter()->forget_operations(); },
          WithoutGil())
      .def("set_watchdog_status", set_watchdog_status, "status"_a, WithoutGil())
      // Each rendezvous has its keys under a token of its own, so no old key is ever read.
      .def("_delete_tcpstore_key", [](Self&) {})
      .def("get_error", &Self::getError, WithoutGil())
      // torch calls this on ranks that a new group leaves out. Our groups need nothing from them.
      .def("perform_nocolor_split", [](Self&, c10::Device) {});

  module.def("_set_gloo_factory", set_gloo_factory);
  module.def("_connect_gloo", hccl::connect_gloo_backend, WithoutGil());
  module.def("_finish_all_groups", hccl::finish_all_groups, "drain"_a, WithoutGil());
}

}  // namespace npu::python
