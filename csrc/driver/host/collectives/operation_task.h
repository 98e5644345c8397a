// What collectives and transfers have in common as tasks: the launch status, and failing the group.
#pragma once

#include "driver/host/collectives/group.h"
#include "driver/host/runtime/stream.h"

namespace npu::host {

class OperationTask : public Task {
 public:
  OperationTask(std::shared_ptr<Group> group, driver::Operation operation)
      : group_(std::move(group)), operation_(std::move(operation)) {}

  std::shared_ptr<driver::LaunchStatus> status() const { return status_; }
  bool advance(Deadline pause) noexcept final;

 protected:
  // As advance(), but throws on failure.
  virtual bool run(Deadline pause) = 0;

  const std::shared_ptr<Group> group_;
  const driver::Operation operation_;

 private:
  struct LaunchStatus final : driver::LaunchStatus {
    driver::Stage stage() const override { return current.load(std::memory_order_acquire); }
    driver::Timeout started_at() const override { return started.load(std::memory_order_relaxed); }
    driver::Timeout ended_at() const override { return ended.load(std::memory_order_relaxed); }
    void set(driver::Stage stage) {
      (stage == driver::Stage::kRunning ? started : ended)
          .store(driver::steady_now(), std::memory_order_relaxed);
      current.store(stage, std::memory_order_release);
    }

    std::atomic<driver::Timeout> started{}, ended{};
    std::atomic<driver::Stage> current{driver::Stage::kQueued};
  };

  const std::shared_ptr<LaunchStatus> status_ = std::make_shared<LaunchStatus>();
};

}  // namespace npu::host
