#include "distributed/backend/recovery.h"

#include "core/memory/allocator.h"
#include "core/memory/safety.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

auto describe_damage(int64_t index) {
  const hccl::Damage damage = hccl::find_damage(checked_index(index));
  std::vector<std::pair<uintptr_t, size_t>> ranges;
  for (const auto& [data, bytes] : damage.memory)
    ranges.emplace_back(reinterpret_cast<uintptr_t>(data), bytes);
  return std::pair(ranges, damage.error);
}

}  // namespace

void bind_recovery(py::module_& module) {
  module.def("stop", [](int64_t index) { hccl::stop_device(checked_index(index)); }, WithoutGil());
  module.def(
      "restart", [](int64_t index) { hccl::restart_device(checked_index(index)); }, WithoutGil());
  module.def("damage", describe_damage, WithoutGil());
  module.def("mark_all_unsafe",
             [](int64_t index) { allocator().mark_all_unsafe(checked_index(index)); });
  module.def("mark_safe", mark_storage_safe);
  module.def("is_safe", is_safe);
}

}  // namespace npu::python
