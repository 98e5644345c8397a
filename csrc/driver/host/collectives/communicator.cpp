#include "driver/host/collectives/communicator.h"

#include "driver/host/collectives/card_limits.h"
#include "driver/host/collectives/collective.h"
#include "driver/host/collectives/network.h"
#include "driver/host/collectives/p2p.h"

namespace npu::host {
namespace {

using driver::Launch;
using driver::LaunchStatus;

// How long a collective may wait on its caller's thread, where nothing can interrupt it.
constexpr auto kInlineWait = std::chrono::milliseconds(20);

class Communicator final : public driver::Communicator {
 public:
  explicit Communicator(const driver::GroupSpec& spec)
      : is_strict_(wants_strict_mode()), rank_(spec.rank), group_(Group::join(spec)) {}
  ~Communicator() override { group_->close(); }

  void bind(driver::Device& device) override {
    group_->bind(static_cast<Device&>(device));
    group_->device().add_error_listener(group_);
  }

  bool can_reduce(const driver::DType& dtype, driver::Reduction reduction) const override {
    return host::can_reduce(dtype.arithmetic, reduction);
  }

  void check(const driver::Operation& operation) const override {
    if (is_strict_) check_card_limits(operation, rank_);
  }

  std::vector<std::shared_ptr<LaunchStatus>> launch(std::span<const Launch> unit) override {
    std::vector<std::shared_ptr<LaunchStatus>> statuses;
    for (const auto& [operation, stream] : unit) {
      std::unique_ptr<OperationTask> task;
      if (is_p2p(operation.kind)) {
        task = std::make_unique<P2pTask>(group_, operation);
      } else {
        task = std::make_unique<Collective>(group_, operation);
      }
      statuses.push_back(task->status());
      static_cast<Stream*>(stream)->enqueue(std::move(task));
    }
    return statuses;
  }

  std::shared_ptr<LaunchStatus> run_here(const Launch& launch) override {
    auto& stream = *static_cast<Stream*>(launch.stream);
    auto collective = std::make_unique<Collective>(group_, launch.operation);
    std::shared_ptr<LaunchStatus> status = collective->status();
    std::unique_ptr<Task> task = std::move(collective);
    if (group_->topology().node_count() == 1) {
      return stream.run_here(task, Clock::now() + kInlineWait) ? status : nullptr;
    }
    // A wait on the network cannot pause.
    if (!stream.query()) return nullptr;
    stream.enqueue(std::move(task));
    return status;
  }

  driver::PendingPeers pending_peers(driver::Kind kind, int peer) override {
    if (is_p2p(kind)) return pending_p2p_peer(*group_, kind, peer);
    const Topology& topology = group_->topology();
    const ControlBlock& control = group_->control();
    driver::PendingPeers pending_peers;
    const uint64_t barrier = control.slot(topology.slot).barriers.load();
    for (int rank : topology.locals()) {
      // In this order: a peer that did its part and then left is not missed.
      const bool gone = group_->is_gone(rank);
      if (control.slot(topology.slot_of[rank]).barriers.load() >= barrier) continue;
      pending_peers.awaited.push_back(rank);
      if (gone) pending_peers.gone.push_back(rank);
    }
    std::vector<int> remote = awaited_remote_ranks(*group_, topology.slot);
    if (remote.empty() && pending_peers.awaited == std::vector{topology.locals().front()})
      remote = awaited_remote_ranks(*group_, /*slot=*/0);
    if (!remote.empty()) pending_peers.awaited = remote;
    return pending_peers;
  }

  std::optional<Error> failure() override { return group_->failure(); }
  void fail(const Error& error) override { group_->fail(error); }
  void close() override { group_->close(); }
  uintptr_t handle() const override { return reinterpret_cast<uintptr_t>(group_.get()); }

 private:
  const bool is_strict_;
  const int rank_;
  const std::shared_ptr<Group> group_;
};

}  // namespace

std::unique_ptr<driver::Communicator> create_communicator(const driver::GroupSpec& spec) {
  return std::make_unique<Communicator>(spec);
}

}  // namespace npu::host
