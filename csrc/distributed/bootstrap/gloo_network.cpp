#include "distributed/bootstrap/gloo_network.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <linux/filter.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>

#include <future>
#include <list>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "util/os.h"
#include "util/running_clock.h"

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

  void exchange(const Messages& sends, const Messages& receives) override {
    std::unique_lock lock(mutex_);
    const c10::intrusive_ptr<c10d::Backend> gloo = gloo_;
    if (!gloo) throw closed();
    std::vector<WorkPtr> works;
    for (const bool is_send : {false, true}) {
      for (const auto& [peer, channel, data, bytes] : is_send ? sends : receives) {
        std::vector<at::Tensor> buffer{
            at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte)};
        works.push_back(is_send ? gloo->send(buffer, peer, channel)
                                : gloo->recv(buffer, peer, channel));
      }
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

// Keeps what Gloo publishes, which holds the socket address of its listener.
class GlooAddressStore final : public c10d::PrefixStore {
 public:
  explicit GlooAddressStore(c10::intrusive_ptr<c10d::Store> store)
      : PrefixStore("gloo", std::move(store)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    published_.append(value.begin(), value.end());
    PrefixStore::set(key, value);
  }

  // Other threads may have opened listeners meanwhile.
  bool is_gloo_listener(int socket) const {
    sockaddr_in6 address{};
    int listens = 0;
    socklen_t size = sizeof(address), flag_size = sizeof(listens);
    return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size) == 0 &&
           listens != 0 && getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
           address.sin6_family != AF_UNIX && size <= sizeof(address) &&
           published_.find(reinterpret_cast<const char*>(&address), 0, size) != std::string::npos;
  }

 private:
  std::string published_;
};

// Gloo keeps every connection that it is offered, and aborts the process when it runs out of
// descriptors. It also does so if its listener is closed, so the kernel drops the packets instead.
void admit_nobody(int listener) {
  sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog filter{1, &drop};
  if (setsockopt(listener, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) != 0) {
    TORCH_WARN_ONCE(system_error("close Gloo's port to strangers").message());
  }
}

// Whoever connects first and sends a peer's number is that peer to Gloo.
void exchange_proofs(driver::Network& network, const AuthenticatedStore& store, int rank, int size,
                     std::chrono::milliseconds timeout) {
  const auto key = [](int from, int to) { return concat("proof/", from, "/", to); };
  // True if all are right. A proof is good for one direction of one pair of this group.
  std::future<bool> proven = std::async(std::launch::async, [&] {
    for (int step = 1; step < size; ++step) {
      const int to = (rank + step) % size, from = (rank + size - step) % size;
      std::string mine = store.signature(key(rank, to), ""), theirs(mine.size(), '\0');
      network.exchange({{to, 0, mine.data(), mine.size()}},
                       {{from, 0, theirs.data(), theirs.size()}});
      if (!store.is_signature(theirs, key(from, rank), "")) return false;
    }
    return true;
  });
  auto end_thread = c10::make_scope_exit([&] { network.close(); });
  RunningClock clock;
  double left = std::chrono::duration<double>(timeout).count();
  wait_until([&](driver::Timeout slice) {
    return proven.wait_for(slice) == std::future_status::ready || (left -= clock.advance()) <= 0;
  });
  std::string problem = "a peer did not prove that it has the job's secret";
  try {
    if (left > 0 && proven.get()) return end_thread.release();
  } catch (const std::exception& error) {
    problem = error.what();
  }
  raise(dist_error(Code::kUnavailable, "Could not connect to the other nodes: ", problem,
                   "\nA rank has failed, or a process outside the job took its place at Gloo's "
                   "port."));
}

}  // namespace

void set_gloo_factory(GlooFactory factory) {
  gloo_factory = new GlooFactory(std::move(factory));
}

c10::intrusive_ptr<c10d::Backend> connect_gloo_backend(
    const c10::intrusive_ptr<AuthenticatedStore>& store, int rank, int size,
    std::chrono::milliseconds timeout, bool is_one_host) {
  if (gloo_factory == nullptr) {
    raise(dist_error(Code::kNotSupported, "A group that spans nodes needs a Gloo factory."));
  }
  // All members have just met, so one that takes long now cannot be reached or has failed.
  timeout = std::min(timeout, std::chrono::seconds(60) + size * std::chrono::milliseconds(100));
  const auto before = open_sockets();
  const auto addresses = c10::make_intrusive<GlooAddressStore>(store);
  auto gloo = (*gloo_factory)(addresses, rank, size, timeout, is_one_host);
  // A forked child would keep the connections open, and so hide its parent's death.
  for (const auto& [socket, inode] : open_sockets()) {
    const auto known = before.find(socket);
    if (known != before.end() && known->second == inode) continue;
    keep_from_children(socket, inode);
    if (addresses->is_gloo_listener(socket)) admit_nobody(socket);
  }
  GlooNetwork network(gloo);
  exchange_proofs(network, *store, rank, size, timeout);
  return gloo;
}

std::shared_ptr<driver::Network> connect_gloo(const c10::intrusive_ptr<AuthenticatedStore>& store,
                                              int rank, int size, std::chrono::milliseconds timeout,
                                              bool is_one_host) {
  // Gloo's thread spins for a connection's lock. So it must not preempt the sender that holds it,
  // which a batch thread never does. It inherits the policy from this one.
  const sched_param no_priority{};
  const bool is_changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &no_priority) == 0;
  const auto restore = c10::make_scope_exit([&] {
    if (is_changed) sched_setscheduler(0, SCHED_OTHER, &no_priority);
  });
  return std::make_shared<GlooNetwork>(
      connect_gloo_backend(store, rank, size, timeout, is_one_host));
}

}  // namespace npu::hccl
