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

  void exchange(const Messages& sends, const Messages& receives) override {
    std::unique_lock lock(wires_.mutex);
    const auto out = [&](const Message& send) {
      return std::tuple(rank_, send.peer, send.channel);
    };
    const auto await = [&](int peer, auto holds) {
      wires_.changed.notify_all();
      wires_.changed.wait(lock,
                          [&] { return holds() || wires_.closed[peer] || wires_.closed[rank_]; });
      if (holds()) return;
      for (const Message& send : sends) wires_.offers.erase(out(send));
      throw std::runtime_error("connection lost");
    };
    for (const Message& send : sends) check(wires_.offers.emplace(out(send), send).second);
    for (const Message& receive : receives) {
      const std::tuple in(receive.peer, rank_, receive.channel);
      await(receive.peer, [&] { return wires_.offers.contains(in); });
      const Message offer = wires_.offers.extract(in).mapped();
      check(offer.bytes <= receive.bytes);
      std::memcpy(receive.data, offer.data, offer.bytes);
      wires_.changed.notify_all();
    }
    for (const Message& send : sends) {
      await(send.peer, [&] { return !wires_.offers.contains(out(send)); });
    }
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
