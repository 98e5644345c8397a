#include "driver/cann/unit.h"

#include <algorithm>

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Launch;
using driver::Operation;

// HCCL cannot send to the rank itself. The n-th such receive copies from the n-th such send.
void copy_to_self(std::span<const Launch> unit, const Receipts& receipts, int rank) {
  std::vector<size_t> sends, receives;
  for (size_t i = 0; i < unit.size(); ++i) {
    const Operation& operation = unit[i].operation;
    if (is_transfer(operation.kind) && operation.peer == rank)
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
    Receipt &sent = *receipts[sends[i]], &received = *receipts[receives[i]];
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

void enqueue_transfer(Links& links, const Operation& operation,
                      const std::shared_ptr<Receipt>& receipt) {
  const Endpoint endpoint = links.endpoint_for(operation);
  if (Handshake* handshake = links.handshake_for(operation)) {
    receipt->expect_parts();
    handshake->watch(receipt);
    handshake->enqueue(operation, endpoint, receipt->stream());
  }
  enqueue(operation, endpoint, receipt->stream());
}

void enqueue_collective(Links& links, const Operation& operation, Receipt& receipt, Turn& turn) {
  Stream* const shared = links.buffer_stream();
  Stream& stream = shared ? *shared : receipt.stream();
  if (shared) order_after(stream, receipt.stream());
  if (may_block(operation.kind) || !even_count(operation)) receipt.expect_parts();
  if (may_block(operation.kind) && links.gives_up_early()) {
    // After this, all members are here with idle streams, and the call has nothing to wait for.
    const Operation barrier{.kind = Kind::kBarrier};
    enqueue(barrier, links.endpoint_for(barrier), stream);
    turn.unlock();
    links.drain(stream);
    turn = links.take_turn();
  }
  enqueue(operation, links.endpoint_for(operation), stream);
  if (shared) order_after(receipt.stream(), stream);
}

}  // namespace

void enqueue_unit(Links& links, std::span<const Launch> unit, const Receipts& receipts, int rank,
                  Turn& turn) {
  copy_to_self(unit, receipts, rank);
  for (const size_t i : round_robin(unit)) {
    const Operation& operation = unit[i].operation;
    if (is_transfer(operation.kind) && operation.peer == rank) continue;
    receipts[i]->enclose([&] {
      is_transfer(operation.kind) ? enqueue_transfer(links, operation, receipts[i])
                                  : enqueue_collective(links, operation, *receipts[i], turn);
    });
  }
}

void connect_and_enqueue(Links& links, std::span<const Launch> unit, const Receipts& receipts,
                         int rank) {
  // If each rank takes its peers in ascending order, no cycle of ranks waits for each other.
  std::vector<const Operation*> order;
  for (const Launch& launch : unit) order.push_back(&launch.operation);
  std::ranges::stable_sort(
      order, {}, [](const Operation* each) { return is_transfer(each->kind) ? each->peer : -1; });
  for (const Operation* operation : order) links.connect(*operation);
  Turn turn = links.take_turn();
  enqueue_unit(links, unit, receipts, rank, turn);
}

}  // namespace npu::cann
