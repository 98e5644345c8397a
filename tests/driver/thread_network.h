// A network between threads, with the same promises as the real one and no more: a send waits for
// its receive, and a message longer than its receive is fatal.
#pragma once

#include <condition_variable>
#include <cstring>
#include <mutex>

#include "check.h"
#include "driver/api/communicator.h"

namespace npu::test {

struct Wires {
  explicit Wires(int size) : closed(size) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::tuple<int, int, int>, driver::Network::Message> offers;  // From, to, channel.
  std::vector<bool> closed;
};

class ThreadNetwork final : public driver::Network {
 public:
  ThreadNetwork(Wires& wires, int rank) : wires_(wires), rank_(rank) {}

  void exchange(const std::optional<Message>& send,
                const std::optional<Message>& receive) override {
    std::unique_lock lock(wires_.mutex);
    const std::tuple out(rank_, send ? send->peer : -1, send ? send->channel : 0);
    const auto await = [&](int peer, auto holds) {
      wires_.changed.notify_all();
      wires_.changed.wait(lock,
                          [&] { return holds() || wires_.closed[peer] || wires_.closed[rank_]; });
      if (holds()) return;
      wires_.offers.erase(out);
      throw std::runtime_error("connection lost");
    };
    if (send) check(wires_.offers.emplace(out, *send).second);
    if (receive) {
      const std::tuple in(receive->peer, rank_, receive->channel);
      await(receive->peer, [&] { return wires_.offers.contains(in); });
      const Message offer = wires_.offers.extract(in).mapped();
      check(offer.bytes <= receive->bytes);
      std::memcpy(receive->data, offer.data, offer.bytes);
      wires_.changed.notify_all();
    }
    if (send) await(send->peer, [&] { return !wires_.offers.contains(out); });
  }

  void close() override {
    const std::lock_guard lock(wires_.mutex);
    wires_.closed[rank_] = true;
    wires_.changed.notify_all();
  }

 private:
  Wires& wires_;
  const int rank_;
};

}  // namespace npu::test
