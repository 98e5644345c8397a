#include "core/runtime/errors.h"
#include "distributed/backend/process_group.h"
#include "python/bindings.h"
#include "util/cgroup.h"

namespace npu::python {
namespace {

template <typename Test>
const char* run_vendors_test(uintptr_t address, size_t bytes, Test test) {
  const driver::MemoryRange workspace{reinterpret_cast<void*>(address), bytes};
  const driver::TestResult result = with_torch_errors([&] { return test(workspace); });
  if (result == driver::TestResult::kNotRun) return "absent";
  return result == driver::TestResult::kPassed ? "passed" : "faulty";
}

}  // namespace

// The tests block for as long as they like, so torch_npu.health runs them where it can give up.
void bind_health(py::module_& module) {
  module.def(
      "test_cores",
      [](int64_t index, uintptr_t address, size_t bytes) {
        return run_vendors_test(address, bytes, [&](driver::MemoryRange workspace) {
          return open_device(checked_index(index)).test_cores(workspace);
        });
      },
      WithoutGil());
  module.def(
      "test_links",
      [](hccl::ProcessGroupHCCL& group, uintptr_t address, size_t bytes) {
        return run_vendors_test(address, bytes, [&](driver::MemoryRange workspace) {
          return group.test_links(workspace);
        });
      },
      WithoutGil());
  module.def("usable_memory", usable_memory);
}

}  // namespace npu::python
