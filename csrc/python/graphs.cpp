#include "core/graph/external_event.h"
#include "core/graph/graph.h"
#include "python/bindings.h"

namespace npu::python {

void bind_graphs(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def(
          "capture_begin",
          [](Graph& self, c10::MempoolId_t pool, bool is_global) {
            using Mode = at::GraphCaptureMode;
            self.capture_begin(pool, is_global ? Mode::Global : Mode::ThreadLocal);
          },
          WithoutGil())
      .def("capture_end", torch::wrap_pybind_function_no_gil(&Graph::capture_end))
      .def("replay", torch::wrap_pybind_function_no_gil(&Graph::replay))
      .def("reset", &Graph::reset, WithoutGil())
      .def("pool", &Graph::pool)
      .def("debug_dump", &Graph::debug_dump, WithoutGil());
  py::class_<ExternalEvent>(module, "ExternalEvent")
      .def(py::init())
      .def("record", &ExternalEvent::record, WithoutGil())
      .def("wait", &ExternalEvent::wait, WithoutGil())
      .def("reset", &ExternalEvent::reset, WithoutGil());
  module.def("new_pool_id", MemoryPool::new_id);
}

}  // namespace npu::python
