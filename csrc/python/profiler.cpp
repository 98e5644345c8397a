#include "python/bindings.h"

namespace npu::python {

void bind_profiler(py::module_&) {}

}  // namespace npu::python
