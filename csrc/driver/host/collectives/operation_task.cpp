#include "driver/host/collectives/operation_task.h"

namespace npu::host {

using driver::Stage;

bool OperationTask::advance(Deadline pause) noexcept {
  try {
    if (status_->stage() == Stage::kQueued) {
      group_->check();
      // The input may be the output of what failed, in another group. It must not spread.
      if (const auto earlier = group_->device().fault().peek()) throw *earlier;
      status_->set(Stage::kRunning);
    }
    if (!run(pause)) return false;
    status_->set(Stage::kDone);
    return true;
  } catch (const Error& error) {
    // Withdrawing a receive harms nobody. In anything else, a peer may be reading our buffers.
    const bool withdrawn = operation_.kind == driver::Kind::kRecv && group_->is_closed();
    if (!withdrawn) group_->fail(Error(Module::kDist, error.code(), error.message()));
  } catch (const std::exception& error) {
    group_->fail(dist_error(Code::kInternal, name_of(operation_.kind), " failed on ",
                            group_->name_ranks({group_->topology().rank}), ": ", error.what()));
  }
  status_->set(Stage::kFailed);
  return true;
}

}  // namespace npu::host
