#include "python/bindings.h"

namespace npu::python {

void bind_graphs(py::module_&) {}

}  // namespace npu::python
