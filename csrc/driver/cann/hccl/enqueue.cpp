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

void enqueue_collective(HcclCommCache& comms, const Operation& operation, LaunchStatus& status,
                        HcclLock& hccl_lock) {
  Stream* const shared = comms.buffer_stream();
  Stream& stream = shared ? *shared : status.stream();
  if (shared) order_after(stream, status.stream());
  if (may_block(operation.kind) || !even_count(operation)) status.expect_parts();
  if (may_block(operation.kind) && comms.gives_up_early()) {
    // After this, all members are here with idle streams, and the call has nothing to wait for.
    const Operation barrier{.kind = Kind::kBarrier};
    enqueue(barrier, comms.endpoint_for(barrier), stream);
    hccl_lock.unlock();
    comms.drain(stream);
    hccl_lock = comms.lock_hccl();
  }
  enqueue(operation, comms.endpoint_for(operation), stream);
  if (shared) order_after(status.stream(), stream);
}

}  // namespace

void enqueue_connected(HcclCommCache& comms, std::span<const Launch> unit,
                       const LaunchStatuses& statuses, int rank, HcclLock& hccl_lock) {
  copy_to_self(unit, statuses, rank);
  for (const size_t i : round_robin(unit)) {
    const Operation& operation = unit[i].operation;
    if (is_p2p(operation.kind) && operation.peer == rank) continue;
    statuses[i]->enclose([&] {
      is_p2p(operation.kind) ? enqueue_p2p(comms, operation, statuses[i])
                             : enqueue_collective(comms, operation, *statuses[i], hccl_lock);
    });
  }
}

void connect_and_enqueue(HcclCommCache& comms, std::span<const Launch> unit,
                         const LaunchStatuses& statuses, int rank) {
  // If each rank takes its peers in ascending order, no cycle of ranks waits for each other.
  std::vector<const Operation*> order;
  for (const Launch& launch : unit) order.push_back(&launch.operation);
  std::ranges::stable_sort(
      order, {}, [](const Operation* each) { return is_p2p(each->kind) ? each->peer : -1; });
  const bool has_new_route = std::ranges::any_of(order, [&](const Operation* each) {
    return !is_p2p(each->kind) && !comms.is_connected(*each);
  });
  for (const Operation* operation : order) comms.connect(*operation);
  HcclLock hccl_lock = has_new_route ? comms.lock_hccl_for_new_route() : comms.lock_hccl();
  enqueue_connected(comms, unit, statuses, rank, hccl_lock);
}

}  // namespace npu::cann
