#include "driver/host/transfer.h"

#include <algorithm>
#include <cstring>

#include "driver/host/link_faults.h"

namespace npu::host {
namespace {

using driver::Kind;
using Lane = Group::Lane;
using Message = driver::Network::Message;

// Network channels, by the role of the rank that writes. Collectives use 0.
constexpr int kFromSender = 1;
constexpr int kFromReceiver = 2;
constexpr size_t kLargestMessage = 64 << 20;

Channel& channel_of(const Group& group, Kind kind, int peer) {
  const int mine = group.topology().seat, theirs = group.topology().seat_of[peer];
  return kind == Kind::kSend ? group.control().channel(mine, theirs)
                             : group.control().channel(theirs, mine);
}

bool is_offered(const Channel& channel) {
  return channel.posted.load() > channel.taken.load();
}

}  // namespace

bool Transfer::run(Deadline) {
  if (!group_->topology().is_local(peer_)) {
    cross_network();
  } else if (sends_) {
    send_locally();
  } else {
    receive_locally();
  }
  return true;
}

void Transfer::send_locally() {
  Channel& channel = channel_of(*group_, Kind::kSend, peer_);
  group_->share_memory_with(peer_);
  channel.signature = signature_;
  channel.offset = bytes_ == 0 ? 0 : group_->device().arena().offset_of(span_.data, bytes_);
  channel.posted.fetch_add(1);
  channel.doorbell.ring();
  group_->await(channel.doorbell, [&] { return !is_offered(channel); }, kUntilEnded);
}

void Transfer::receive_locally() {
  Channel& channel = channel_of(*group_, Kind::kRecv, peer_);
  std::atomic<Lane>& lane = group_->lane(Kind::kRecv, peer_);
  lane = Lane::kWaiting;
  group_->await(channel.doorbell, [&] { return is_offered(channel); }, kUntilEnded);
  lane = Lane::kIdle;
  group_->check_devices_differ(group_->topology().rank, peer_);
  verify(channel.signature);
  const std::byte* source = group_->memory_of(peer_, channel.offset, bytes_);
  LinkFaults link(*group_, operation_);
  link.expect(peer_);
  if (bytes_ > 0) link.carry(peer_, [&] { std::memmove(span_.data, source, bytes_); });
  link.corrupt();
  group_->check();  // A sender that gave up may have reused its buffer meanwhile.
  channel.taken.fetch_add(1);
  channel.doorbell.ring();
}

void Transfer::cross_network() {
  std::atomic<Lane>& lane = group_->lane(operation_.kind, peer_);
  const auto exchange = [&](const std::optional<Message>& send,
                            const std::optional<Message>& receive) {
    try {
      group_->network().exchange(send, receive);
    } catch (const std::exception&) {
      // Whether that is a failure depends on whether anybody waits for this transfer.
      lane = Lane::kLost;
      group_->await(group_->control().header().meetings, [] { return false; }, kUntilEnded);
    }
  };
  lane = Lane::kWaiting;
  Signature mine = signature_, theirs{};
  exchange(Message{peer_, sends_ ? kFromSender : kFromReceiver, &mine, sizeof(mine)},
           Message{peer_, sends_ ? kFromReceiver : kFromSender, &theirs, sizeof(theirs)});
  verify(theirs);
  for (size_t done = 0; done < bytes_; done += kLargestMessage) {
    const Message part{peer_, kFromSender, static_cast<std::byte*>(span_.data) + done,
                       std::min(kLargestMessage, bytes_ - done)};
    sends_ ? exchange(part, std::nullopt) : exchange(std::nullopt, part);
  }
  lane = Lane::kIdle;
}

void Transfer::verify(const Signature& theirs) const {
  if (signature_.agrees_with(theirs)) return;
  throw dist_error(Code::kHccl, "Transfer mismatch: a send and its receive disagree in group '",
                   group_->name(), "'.\n  ", group_->name_ranks({group_->topology().rank}),
                   " called ", signature_.describe({}), "\n  ", group_->name_ranks({peer_}),
                   " called ", theirs.describe({}),
                   "\nSends and receives between two ranks match in the order they are made, and ",
                   "each pair needs the same size, dtype and tag.");
}

driver::Holdup transfer_holdup(Group& group, Kind kind, int peer) {
  bool gone = false, waits = false;
  if (group.topology().is_local(peer)) {
    // In this order: a peer that did its part and then left is not missed.
    gone = group.is_gone(peer);
    const bool offered = is_offered(channel_of(group, kind, peer));
    waits = kind == Kind::kSend ? offered : !offered && group.lane(kind, peer) == Lane::kWaiting;
  } else {
    const Lane lane = group.lane(kind, peer);
    gone = lane == Lane::kLost;
    waits = lane != Lane::kIdle;
  }
  driver::Holdup holdup;
  if (waits) holdup.awaited.push_back(peer);
  if (waits && gone) holdup.gone.push_back(peer);
  return holdup;
}

}  // namespace npu::host
