#include "python/bindings.h"

namespace npu::python {

void bind_recovery(py::module_&) {}

}  // namespace npu::python
