#include "distributed/gloo_network.h"

#include <c10/util/ScopeExit.h>

#include <list>

#include "core/errors.h"
#include "driver/os.h"

namespace npu::hccl {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

GlooFactory* gloo_factory = nullptr;

// Deadlines are kept above the driver, and they end a wait here through close().
constexpr std::chrono::milliseconds kGlooTimeout = std::chrono::hours(24 * 365);

// Uses only Gloo's send and recv. Unlike its collectives they can be aborted, and they leave
// nothing in its worker threads for the destructor to wait for.
class GlooNetwork final : public driver::Network {
 public:
  explicit GlooNetwork(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  void exchange(const std::optional<Message>& send,
                const std::optional<Message>& receive) override {
    std::unique_lock lock(mutex_);
    const c10::intrusive_ptr<c10d::Backend> gloo = gloo_;
    if (!gloo) throw closed();
    std::vector<WorkPtr> works;
    for (const auto* message : {&receive, &send}) {
      if (!*message) continue;
      const auto [peer, channel, data, bytes] = **message;
      std::vector<at::Tensor> buffer{at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte)};
      works.push_back(message == &send ? gloo->send(buffer, peer, channel)
                                       : gloo->recv(buffer, peer, channel));
    }
    const auto entry = pending_.insert(pending_.end(), &works);
    lock.unlock();
    const auto forget = c10::make_scope_exit([&] {
      const std::lock_guard relock(mutex_);
      pending_.erase(entry);
    });
    for (const WorkPtr& work : works) {
      if (!work->wait(kGlooTimeout)) throw closed();
    }
  }

  void close() override {
    c10::intrusive_ptr<c10d::Backend> dropped;  // The connections go with the last reference.
    const std::lock_guard lock(mutex_);
    dropped = std::move(gloo_);
    for (const std::vector<WorkPtr>* works : pending_) {
      for (const WorkPtr& work : *works) work->abort();
    }
  }

 private:
  static Error closed() { return dist_error(Code::kUnavailable, "The network has been closed."); }

  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::list<const std::vector<WorkPtr>*> pending_;
};

}  // namespace

void set_gloo_factory(GlooFactory factory) {
  gloo_factory = new GlooFactory(std::move(factory));
}

std::shared_ptr<driver::Network> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                              int rank, int size, std::chrono::milliseconds timeout,
                                              bool is_one_host) {
  if (gloo_factory == nullptr) {
    raise(dist_error(Code::kNotSupported, "A group that spans nodes needs a Gloo factory."));
  }
  // All members have just met, so one that takes long now cannot be reached or has failed.
  timeout = std::min(timeout, std::chrono::seconds(60) + size * std::chrono::milliseconds(100));
  const auto before = open_sockets();
  auto network =
      std::make_shared<GlooNetwork>((*gloo_factory)(store, rank, size, timeout, is_one_host));
  // A forked child would keep the connections open, and so hide its parent's death.
  for (const auto& [socket, inode] : open_sockets()) {
    const auto known = before.find(socket);
    if (known == before.end() || known->second != inode) keep_from_children(socket, inode);
  }
  return network;
}

}  // namespace npu::hccl
