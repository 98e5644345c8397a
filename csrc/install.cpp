#include "install.h"

#include <ATen/Context.h>

#include "core/check/sanitizer.h"
#include "core/graph/graph.h"
#include "core/memory/pinned_memory.h"
#include "core/registration.h"
#include "core/runtime/device.h"
#include "distributed/backend/ddp_timer.h"
#include "distributed/backend/foreign_tensors.h"
#include "driver/api/absent_driver.h"
#include "driver/cann/driver.h"
#include "driver/cann/hccl/determinism.h"
#include "driver/host/driver.h"
#include "ops/cann/model_step.h"
#include "ops/registration.h"
#include "profiler/trace.h"

namespace npu {
namespace {

void install(std::unique_ptr<driver::Driver> driver, const std::string& notice,
             void (*operators)() = nullptr) {
  c10::register_privateuse1_backend("npu");
  set_driver(std::move(driver), notice, operators);
  register_guard();
  register_hooks();
  register_allocator();
  register_pinned_allocator();
  register_graph();
  ops::register_factories();
  ops::register_views();
  sanitizer::set_host_checks(ops::register_pinned_checks);
  hccl::register_foreign_tensor_check();
  hccl::register_ddp_timer();
  trace::register_with_kineto();
  trace::register_stubs();
}

cann::Determinism pytorchs_determinism() {
  if (!at::globalContext().deterministicAlgorithms()) return cann::Determinism::kOff;
  return at::globalContext().deterministicAlgorithmsWarnOnly() ? cann::Determinism::kPreferred
                                                               : cann::Determinism::kRequired;
}

}  // namespace

void install_host_driver(const std::string& notice) {
  install(host::create_driver(&ops::host_controls()), notice, ops::register_host_operators);
  ops::register_host_fallback();
}

void install_cann_driver(const std::string& why_chosen) {
  install(cann::create_driver(why_chosen), "", ops::register_cann_operators);
  cann::set_determinism_source(pytorchs_determinism);
  ops::register_cann_fallback();
  ops::aclnn::register_capture_rules();
}

void install_without_driver(const std::string& reason) {
  install(std::make_unique<driver::AbsentDriver>(reason), "");
}

}  // namespace npu
