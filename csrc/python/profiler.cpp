#include "core/runtime/stream.h"
#include "profiler/trace.h"
#include "python/bindings.h"

namespace npu::python {

void bind_profiler(py::module_& module) {
  module.def("is_on", trace::is_on);
  // It ends when it is dropped.
  py::class_<trace::Scope>(module, "StreamRange")
      .def(py::init([](const std::string& name, c10::Stream stream) {
        return std::make_unique<trace::Scope>(trace::Work::kRange, name, stream);
      }));
}

}  // namespace npu::python
