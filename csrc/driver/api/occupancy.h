// Shows other processes which devices this one has opened.
#pragma once

#include "util/os.h"
#include "util/settings.h"
#include "util/text.h"

namespace npu {

// An empty memory file, whose name torch_npu/health/preflight/_holders.py looks for in /proc. It
// locks nothing, and ends with the process.
inline Fd mark_as_held(const char* driver, int physical_id) {
  constexpr size_t kLongestNode = 200;  // The kernel limits the name.
  const std::string node = settings::text("TORCH_NPU_NODE_ID").value_or("").substr(0, kLongestNode);
  return create_memory_file(concat("npu-held:", driver, ":", physical_id, ":", node).c_str(), 0);
}

}  // namespace npu
