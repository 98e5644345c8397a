#include "distributed/watchdog/python_hooks.h"

namespace npu::watchdog {

PythonHooks& python_hooks() {
  static auto& hooks = *new PythonHooks;
  return hooks;
}

hccl::CallSite call_site() {
  const auto find = python_hooks().call_site;
  return find == nullptr ? hccl::CallSite() : find();
}

}  // namespace npu::watchdog
