#include "driver/host/collectives/p2p.h"

#include <cstring>

#include "driver/host/collectives/link_faults.h"
#include "driver/host/collectives/network.h"

namespace npu::host {
namespace {

using driver::Kind;
using P2pState = Group::P2pState;

Channel& channel_of(const Group& group, Kind kind, int peer) {
  const int mine = group.topology().slot, theirs = group.topology().slot_of[peer];
  return kind == Kind::kSend ? group.control().channel(mine, theirs)
                             : group.control().channel(theirs, mine);
}

bool is_offered(const Channel& channel) {
  return channel.posted.load() > channel.taken.load();
}

}  // namespace

bool P2pTask::run(Deadline) {
  if (!group_->topology().is_local(peer_)) {
    cross_network();
  } else if (sends_) {
    send_locally();
  } else {
    receive_locally();
  }
  return true;
}

void P2pTask::send_locally() {
  Channel& channel = channel_of(*group_, Kind::kSend, peer_);
  group_->share_memory_with(peer_);
  channel.signature = signature_;
  channel.offset = bytes_ == 0 ? 0 : group_->device().arena().offset_of(span_.data, bytes_);
  channel.posted.fetch_add(1);
  channel.condition.notify_all();
  group_->await(channel.condition, [&] { return !is_offered(channel); }, kUntilEnded);
}

void P2pTask::receive_locally() {
  Channel& channel = channel_of(*group_, Kind::kRecv, peer_);
  std::atomic<P2pState>& p2p_state = group_->p2p_state(Kind::kRecv, peer_);
  p2p_state = P2pState::kWaiting;
  group_->await(channel.condition, [&] { return is_offered(channel); }, kUntilEnded);
  p2p_state = P2pState::kIdle;
  group_->check_devices_differ(group_->topology().rank, peer_);
  verify(channel.signature);
  const std::byte* source = group_->memory_of(peer_, channel.offset, bytes_);
  LinkFaults link(*group_, operation_);
  link.expect(peer_);
  if (bytes_ > 0) link.carry(peer_, [&] { std::memmove(span_.data, source, bytes_); });
  link.corrupt();
  group_->check();  // A sender that gave up may have reused its buffer meanwhile.
  channel.taken.fetch_add(1);
  channel.condition.notify_all();
}

void P2pTask::cross_network() {
  std::atomic<P2pState>& p2p_state = group_->p2p_state(operation_.kind, peer_);
  const auto exchange = [&](const Messages& send, const Messages& receive) {
    try {
      group_->network().exchange(send, receive);
    } catch (const std::exception&) {
      // Whether that is a failure depends on whether anybody waits for this transfer.
      p2p_state = P2pState::kLost;
      group_->await(group_->control().header().barriers, [] { return false; }, kUntilEnded);
    }
  };
  p2p_state = P2pState::kWaiting;
  Signature mine = signature_, theirs{};
  exchange({{peer_, sends_ ? kFromSender : kFromReceiver, &mine, sizeof(mine)}},
           {{peer_, sends_ ? kFromReceiver : kFromSender, &theirs, sizeof(theirs)}});
  verify(theirs);
  for (const auto& part : cut_into_messages(peer_, kFromSender, span_.data, bytes_))
    sends_ ? exchange({part}, {}) : exchange({}, {part});
  p2p_state = P2pState::kIdle;
}

void P2pTask::verify(const Signature& theirs) const {
  if (signature_.agrees_with(theirs)) return;
  throw dist_error(Code::kHccl, "Transfer mismatch: a send and its receive disagree in group '",
                   group_->name(), "'.\n  ", group_->name_ranks({group_->topology().rank}),
                   " called ", signature_.describe({}), "\n  ", group_->name_ranks({peer_}),
                   " called ", theirs.describe({}),
                   "\nSends and receives between two ranks match in the order they are made, and ",
                   "each pair needs the same size, dtype and tag.");
}

driver::PendingPeers pending_p2p_peer(Group& group, Kind kind, int peer) {
  bool gone = false, waits = false;
  if (group.topology().is_local(peer)) {
    // In this order: a peer that did its part and then left is not missed.
    gone = group.is_gone(peer);
    const bool offered = is_offered(channel_of(group, kind, peer));
    waits = kind == Kind::kSend ? offered
                                : !offered && group.p2p_state(kind, peer) == P2pState::kWaiting;
  } else {
    const P2pState p2p_state = group.p2p_state(kind, peer);
    gone = p2p_state == P2pState::kLost;
    waits = p2p_state != P2pState::kIdle;
  }
  driver::PendingPeers pending_peers;
  if (waits) pending_peers.awaited.push_back(peer);
  if (waits && gone) pending_peers.gone.push_back(peer);
  return pending_peers;
}

}  // namespace npu::host
