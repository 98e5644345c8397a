#include "core/check/findings.h"
#include "core/check/sanitizer.h"
#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "ops/host/generated.h"
#include "ops/host/strict.h"
#include "ops/registration.h"
#include "python/bindings.h"
#include "util/settings.h"

namespace npu::python {
namespace {

template <typename Use>
auto with_controls(Use use) {
  return with_torch_errors([&] { return use(operator_controls()); });
}

}  // namespace

void bind_controls(py::module_& module) {
  using Controls = driver::OperatorControls;
  module.def("flag", [](const char* name) { return settings::flag(name).value_or(false); });
  module.def("component_version",
             [](const std::string& component) { return chosen_driver().version(component); });
  module.def("is_strict", ops::is_strict);
  module.def("is_sanitizing", sanitizer::is_on);
  module.def("forget_unordered_work", sanitizer::forget_all_work);
  module.def("collects_findings", findings::is_on);
  module.def("report_refusal",
             [](const std::string& message) { findings::report_refusal(message); });
  module.def("define_generated_kernel", [](const std::string& name, uintptr_t address) {
    const auto op =
        ops::define_generated_kernel(name, reinterpret_cast<ops::GeneratedKernel>(address));
    // torch.ops would take longer to read the four lists than a small kernel takes to run.
    return py::cpp_function(torch::wrap_pybind_function_no_gil(
        [op](const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs,
             const std::vector<int64_t>& integers, const std::vector<double>& reals) {
          torch::jit::Stack stack{inputs, outputs, integers, reals};
          op.callBoxed(stack);
        }));
  });
  module.def("native_operators", ops::native_operators);
  module.def("cpu_fallback_counts", ops::cpu_fallback_counts);
  module.def("allow_hf32", ops::allow_hf32);
  module.def("saturates", [] { return prospective_runtime_options().saturates; });
  module.def("set_sync_debug_mode",
             [](int mode) { set_sync_debug_mode(static_cast<SyncDebugMode>(mode)); });
  module.def("sync_debug_mode", [] { return static_cast<int>(sync_debug_mode()); });

  module.def("init_dump", [] { with_controls([](Controls& each) { each.init_dump(); }); });
  // These two are wrapped so that their warnings are Python's.
  module.def("finalize_dump", torch::wrap_pybind_function([] {
               with_controls([](Controls& each) { each.finalize_dump(); });
             }));
  module.def("set_dump",
             torch::wrap_pybind_function([](std::string file, std::string folder, bool inputs,
                                            bool outputs, std::vector<std::string> operators,
                                            std::vector<std::string> others) {
               with_controls([&](Controls& each) {
                 each.set_dump({file, folder, inputs, outputs, operators, others});
               });
             }));
  module.def("set_operator_timeout", [](int64_t limit) {
    with_controls([&](Controls& each) { each.set_timeout(std::chrono::milliseconds(limit)); });
  });
  module.def(
      "has_overflowed",
      [] {
        return with_controls([](Controls& each) { return each.has_overflowed(current_device()); });
      },
      WithoutGil());
  module.def(
      "clear_overflow",
      [] { with_controls([](Controls& each) { each.clear_overflow(current_device()); }); },
      WithoutGil());
}

}  // namespace npu::python
