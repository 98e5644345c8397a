#include "python/bindings.h"

namespace npu::python {

void bind_health(py::module_&) {}

}  // namespace npu::python
