// Bindings hold no logic, and release the GIL around anything that can block.
#pragma once

#include <torch/csrc/Event.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "core/check/call_stack.h"
#include "distributed/progress/call_site.h"

namespace npu::python {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Python must have checked that it is a torch.Event.
inline c10::Event& event_of(py::handle event) {
  return reinterpret_cast<THPEvent*>(event.ptr())->event;
}

void bind_device(py::module_& module);
void bind_controls(py::module_& module);
void bind_memory(py::module_& module);
void bind_memory_history(py::module_& module);
void bind_graphs(py::module_& module);
void bind_health(py::module_& module);
void bind_recovery(py::module_& module);
void bind_profiler(py::module_& module);
void bind_distributed(py::module_& module);
void bind_store(py::module_& module);
void bind_watchdog(py::module_& module);
hccl::CallSite find_call_site();
const CallStack* find_call_stack();
// Sets the label of this thread's call sites, and returns the one before.
py::str exchange_label(const py::str& text);
// Lets the core's waits release the GIL and run signal handlers.
void connect_interpreter();

}  // namespace npu::python
