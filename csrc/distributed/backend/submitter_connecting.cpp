// Waiting for a driver that connects to its peers only at a launch.
#include <c10/util/ScopeExit.h>

#include "core/runtime/wait.h"
#include "distributed/backend/submitter.h"

namespace npu::hccl {

// Without the lock, so that the group can be aborted meanwhile.
void Submitter::connect(std::span<const std::shared_ptr<OpRecord>> records,
                        std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<driver::Communicator> open = communicator_;
  std::vector<bool> were_awaited;
  for (const auto& record : records) were_awaited.push_back(record->is_awaited.exchange(true));
  is_connecting_ = true;
  lock.unlock();
  {
    const auto resume = c10::make_scope_exit([&] {
      // It would be enqueued later, behind who knows what.
      if (!open->finish_launch({})) {
        open->fail(dist_error(Code::kUnavailable, "Group '", group_->name,
                              "' was interrupted while it connected. Create a new one."));
      }
      lock.lock();
      is_connecting_ = false;
    });
    wait_until([&](driver::Timeout slice) { return open->finish_launch(slice); });
  }
  check_usable();
  for (size_t i = 0; i < records.size(); ++i) records[i]->is_awaited = were_awaited[i];
}

void Submitter::await_connection(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  poll_until([&] { return !is_connecting_ || closed_ || failure(); });
  lock.lock();
  check_usable();
}

uintptr_t Submitter::handle() {
  const auto current = [&] {
    const auto open = communicator();
    return open ? open->handle() : 0;
  };
  if (current() == 0) {
    Request barrier{{.kind = driver::Kind::kBarrier}, device_, {}, {}};
    submit({&barrier, 1}, {.async = false});
  }
  return current();
}

}  // namespace npu::hccl
