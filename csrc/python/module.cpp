#include "driver/api/choice.h"
#include "install.h"
#include "python/bindings.h"
#include "util/error.h"

PYBIND11_MODULE(_C, module) {
  npu::python::connect_interpreter();
  // For a malformed setting: no name, and the error.
  module.def("choose_driver", [](const std::string& root) -> std::pair<std::string, py::bytes> {
    try {
      const auto [name, remark] = npu::driver::choose(root);
      return {name, remark};
    } catch (const npu::Error& error) {
      return {"", error.message()};
    }
  });
  module.def("install_host_driver", npu::install_host_driver);
  module.def("install_cann_driver", npu::install_cann_driver);
  module.def("install_without_driver", npu::install_without_driver);
  module.def("error_suffix", [](int part, int code) {
    return npu::error_suffix(static_cast<npu::Module>(part), static_cast<npu::Code>(code));
  });
  npu::python::bind_device(module);
  npu::python::bind_controls(module);
  py::module_ memory = module.def_submodule("_memory");
  npu::python::bind_memory(memory);
  npu::python::bind_memory_history(memory);
  py::module_ graphs = module.def_submodule("_graphs");
  npu::python::bind_graphs(graphs);
  py::module_ health = module.def_submodule("_health");
  npu::python::bind_health(health);
  py::module_ recovery = module.def_submodule("_recovery");
  npu::python::bind_recovery(recovery);
  py::module_ profiler = module.def_submodule("_profiler");
  npu::python::bind_profiler(profiler);
  py::module_ distributed = module.def_submodule("_distributed_c10d");
  npu::python::bind_distributed(distributed);
  npu::python::bind_store(distributed);
  npu::python::bind_watchdog(distributed);
}
