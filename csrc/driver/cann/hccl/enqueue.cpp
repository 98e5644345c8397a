#include "driver/cann/hccl/enqueue.h"

#include <algorithm>

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Launch;
using driver::Operation;

// HCCL cannot send to the rank itself. The n-th such receive copies from the n-th such send.
void copy_to_self(std::span<const Launch> unit, const LaunchStatuses& statuses, int rank) {
  std::vector<size_t> sends, receives;
  for (size_t i = 0; i < unit.size(); ++i) {
    const Operation& operation = unit[i].operation;
    if (is_p2p(operation.kind) && operation.peer == rank)
      (operation.kind == Kind::kSend ? sends : receives).push_back(i);
  }
  for (size_t i = 0; i < std::min(sends.size(), receives.size()); ++i) {
    const Operation &send = unit[sends[i]].operation, &receive = unit[receives[i]].operation;
    if (send.inputs[0].count != receive.outputs[0].count || send.dtype != receive.dtype ||
        send.tag != receive.tag) {
      throw dist_error(Code::kHccl,
                       "Transfer mismatch: a rank's send to itself and its receive differ in size, "
                       "dtype or tag.");
    }
    LaunchStatus &sent = *statuses[sends[i]], &received = *statuses[receives[i]];
    Event copied(received.stream().device(), Event::kPlain);
    received.enclose([&] {
      received.stream().copy(receive.outputs[0].data, send.inputs[0].data,
                             send.inputs[0].count * send.dtype.size,
                             driver::CopyKind::kDeviceToDevice);
      copied.record(received.stream());
    });
    sent.enclose([&] { sent.stream().wait(copied); });
  }
}

// A stream's queue is bounded, and holds the caller when it is full. If all of one stream's
// transfers went first, they could wait for transfers that never get enqueued.
std::vector<size_t> round_robin(std::span<const Launch> unit) {
  std::map<const driver::Stream*, size_t> lengths;
  std::vector<size_t> order, places;
  for (const Launch& launch : unit) {
    order.push_back(order.size());
    places.push_back(lengths[launch.stream]++);
  }
  std::ranges::stable_sort(order, {}, [&](size_t i) { return places[i]; });
  return order;
}

void order_after(Stream& later, Stream& earlier) {
  Event reached(earlier.device(), Event::kPlain);
  reached.record(earlier);
  later.wait(reached);
}

void enqueue_p2p(HcclCommCache& comms, const Operation& operation,
                 const std::shared_ptr<LaunchStatus>& status) {
  const Endpoint endpoint = comms.endpoint_for(operation);
  if (Handshake* handshake = comms.handshake_for(operation)) {
    status->expect_parts();
    handshake->watch(status);
    handshake->enqueue(operation, endpoint, status->stream());
  }
  enqueue(operation, endpoint, status->stream());
}

// Without the lock, so that other groups go on.
void await_stream(HcclCommCache& comms, Stream& stream, HcclLock& hccl_lock) {
  hccl_lock.unlock();
  comms.drain(stream);
  hccl_lock = comms.lock_hccl();
}

// The all-to-all as all members will make it, connected.
Operation agree_on_all_to_all(HcclCommCache& comms, Operation operation, LaunchStatus& status,
                              Stream& stream, HcclLock& hccl_lock) {
  comms.vote_on_all_to_all(operation, hccl_lock);
  AllToAllChoice& choice = comms.all_to_all();
  if (*choice.is_even(operation.dtype)) {
    const Operation& announcement = choice.announcement(operation);
    comms.connect_collective(announcement, hccl_lock);
    status.expect_parts();
    enqueue(announcement, comms.endpoint_for(announcement), stream);
    if (!operation.is_declared_even) {
      await_stream(comms, stream, hccl_lock);
      operation.is_declared_even = choice.read_announcements(operation.dtype);
    }
  } else {
    operation.is_declared_even = false;
  }
  comms.connect_collective(operation, hccl_lock);
  return operation;
}

void enqueue_collective(HcclCommCache& comms, const Operation& given, LaunchStatus& status,
                        HcclLock& hccl_lock) {
  Stream* const shared = comms.buffer_stream();
  Stream& stream = shared ? *shared : status.stream();
  if (shared) order_after(stream, status.stream());
  std::optional<Operation> agreed;
  if (given.kind == Kind::kAllToAll)
    agreed = agree_on_all_to_all(comms, given, status, stream, hccl_lock);
  const Operation& operation = agreed ? *agreed : given;
  if (may_block(operation) || !even_count(operation)) status.expect_parts();
  if (may_block(operation) && comms.gives_up_early()) {
    // After this, all members are here with idle streams, and the call has nothing to wait for.
    const Operation barrier{.kind = Kind::kBarrier};
    enqueue(barrier, comms.endpoint_for(barrier), stream);
    await_stream(comms, stream, hccl_lock);
  }
  enqueue(operation, comms.endpoint_for(operation), stream);
  if (shared) order_after(status.stream(), stream);
}

}  // namespace

bool needs_no_wait(HcclCommCache& comms, const Operation& operation) {
  if (may_block(operation) || !comms.is_connected(operation)) return false;
  if (operation.kind != Kind::kAllToAll) return true;
  const AllToAllChoice& choice = comms.all_to_all();
  return choice.is_even(operation.dtype).value_or(false) &&
         comms.is_connected(choice.announcement(operation));
}

void enqueue_unit(HcclCommCache& comms, std::span<const Launch> unit,
                  const LaunchStatuses& statuses, int rank, HcclLock& hccl_lock) {
  copy_to_self(unit, statuses, rank);
  for (const size_t i : round_robin(unit)) {
    const Operation& operation = unit[i].operation;
    if (is_p2p(operation.kind)) {
      if (operation.peer != rank)
        statuses[i]->enclose([&] { enqueue_p2p(comms, operation, statuses[i]); });
      continue;
    }
    // An all-to-all does not know its call yet.
    if (operation.kind != Kind::kAllToAll) comms.connect_collective(operation, hccl_lock);
    statuses[i]->enclose([&] { enqueue_collective(comms, operation, *statuses[i], hccl_lock); });
  }
}

void connect_and_enqueue(HcclCommCache& comms, std::span<const Launch> unit,
                         const LaunchStatuses& statuses, int rank) {
  std::set<int> new_peers;
  for (const auto& [operation, stream] : unit) {
    if (is_p2p(operation.kind) && !comms.is_connected(operation)) new_peers.insert(operation.peer);
  }
  comms.connect_peers(new_peers);
  HcclLock hccl_lock = comms.lock_hccl();
  enqueue_unit(comms, unit, statuses, rank, hccl_lock);
}

}  // namespace npu::cann
