// A group's HCCL communicators: one for its collectives, and one for each sender and receiver,
// because a communicator runs one operation at a time. Each is made when it is first needed.
//
// HCCL gives up connecting after a limit of its own, and cannot be interrupted meanwhile. So before
// any call that connects, the members wait for each other on the bulletin.
#pragma once

#include <set>

#include "driver/cann/calls.h"
#include "driver/cann/link.h"

namespace npu::cann {

class Links {
 public:
  Links(Device& device, driver::GroupSpec spec, std::shared_ptr<driver::Bulletin> bulletin,
        std::optional<std::string> rank_table);
  Links(const Links&) = delete;
  ~Links();

  bool is_connected(const driver::Operation& operation);
  // Blocks, on one thread at a time. Throws once it is cancelled.
  void connect(const driver::Operation& operation);
  std::unique_lock<std::timed_mutex> take_turn();
  // In a turn.
  Endpoint endpoint_for(const driver::Operation& operation);

  Handle handle();
  // What HCCL has noticed by itself, if it is free to be asked.
  std::optional<Error> error();

  void cancel() { is_cancelled_ = true; }
  // With `in_use`, even under a call that is stuck.
  void destroy(bool in_use);

 private:
  using Ends = std::pair<int, int>;  // Sender and receiver.
  static constexpr Ends kAll{-1, -1};

  Ends ends_of(const driver::Operation& operation) const;
  std::vector<std::shared_ptr<Link>> all();
  int64_t meet(const std::string& key, int size, int64_t remark = 0);
  void make_link(Ends ends);
  void try_link(Ends ends);
  void check_not_cancelled() const;
  void poll(const std::function<bool()>& is_done) const;

  Device& device_;
  const driver::GroupSpec spec_;
  const std::shared_ptr<driver::Bulletin> bulletin_;
  const std::optional<std::string> rank_table_;
  const HcclConfig config_;
  const uint32_t pair_megabytes_;
  void* const scratch_;
  std::atomic<bool> is_cancelled_{false};

  std::mutex mutex_;
  std::map<Ends, std::shared_ptr<Link>> links_;
  std::set<Route> routes_;
  std::set<int> peers_;
};

}  // namespace npu::cann
