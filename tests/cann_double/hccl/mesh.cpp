#include "hccl/mesh.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <thread>
#include <utility>

namespace fake {

struct Descriptor {
  Descriptor(int fd = -1) : fd(fd) {}
  Descriptor(Descriptor&& other) : fd(std::exchange(other.fd, -1)) {}
  void operator=(Descriptor other) { std::swap(fd, other.fd); }
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }
  int fd;
};

struct Frame {
  u64 channel;
  u64 size;
};

struct Peer {
  void write_some() {
    while (!outbox.empty()) {
      auto& next = outbox.front();
      ssize_t count = send(socket.fd, next.data() + sent, next.size() - sent, MSG_NOSIGNAL);
      if (count < 0 && errno == EAGAIN) return;
      if (count >= 0 && (sent += count) < next.size()) continue;
      outbox.pop_front();
      sent = 0;
    }
  }

  void read_some() {
    while (true) {
      bool in_frame = received < sizeof frame;
      char* to =
          in_frame ? reinterpret_cast<char*>(&frame) + received : &body[received - sizeof frame];
      ssize_t count = recv(socket.fd, to, sizeof frame + (in_frame ? 0 : frame.size) - received, 0);
      if (count < 0 && errno == EAGAIN) return;
      if (count <= 0) {
        socket = -1;
        return write_some();
      }
      received += count;
      if (received == sizeof frame) body.resize(frame.size);
      if (received < sizeof frame || received < sizeof frame + frame.size) continue;
      inboxes[frame.channel].push_back(std::exchange(body, {}));
      received = 0;
    }
  }

  Descriptor socket;
  std::deque<std::string> outbox;
  size_t sent = 0;
  Frame frame{};
  std::string body;
  size_t received = 0;
  std::map<u64, std::deque<std::string>> inboxes;
};

namespace {

// `how` is bind or connect. Gives -1 if that fails.
Descriptor open_socket(u64 key, u32 rank, int (*how)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{AF_UNIX, {}};
  int length = snprintf(address.sun_path + 1, 100, "cann-double-%u-%zx-%u", getuid(), key, rank);
  Descriptor result = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (result.fd < 0) fail(kHcclSyscall, "socket: %m");
  if (how(result.fd, reinterpret_cast<sockaddr*>(&address), sizeof address.sun_family + 1 + length))
    return -1;
  return result;
}

bool same_user(const Descriptor& socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == getuid();
}

// Sleeps until `fd` is readable, or for a moment.
void doze(int fd, Deadline deadline) {
  if (Clock::now() >= deadline) fail(kHcclTimeout, "not all ranks came before the connect timeout");
  Unlocked unlocked;
  pollfd entry{fd, POLLIN, 0};
  poll(&entry, 1, 20);
}

}  // namespace

struct Mesh::State {
  void connect_all(u64 key, u32 rank, Deadline deadline) {
    Descriptor listener = open_socket(key, rank, bind);
    REQUIRE(listener.fd >= 0, kHcclParameter, "another caller is rank %u already", rank);
    listen(listener.fd, SOMAXCONN);
    for (u32 lower = 0; lower < rank; ++lower) {
      Descriptor& socket = peers[lower].socket;
      while (socket = open_socket(key, lower, connect), !same_user(socket)) doze(-1, deadline);
      send(socket.fd, &rank, sizeof rank, MSG_NOSIGNAL);
    }
    for (u32 missing = peers.size() - rank - 1; missing;) {
      doze(listener.fd, deadline);
      Descriptor socket = accept4(listener.fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (!same_user(socket)) continue;
      u32 higher = 0;
      while (recv(socket.fd, &higher, sizeof higher, 0) < 0 && errno == EAGAIN)
        doze(socket.fd, deadline);
      if (higher <= rank) continue;
      REQUIRE(higher < peers.size(), kHcclParameter, "rank %u came to a group of %zu", higher,
              peers.size());
      missing -= peers[higher].socket.fd < 0;
      peers[higher].socket = std::move(socket);
    }
  }

  void run() {
    std::lock_guard lock(big_lock());
    while (!closed) {
      std::vector<pollfd> entries;
      for (auto& peer : peers) {
        entries.push_back({peer.socket.fd, short(POLLIN | (peer.outbox.empty() ? 0 : POLLOUT)), 0});
      }
      entries.push_back({bell.fd, POLLIN, 0});
      {
        Unlocked unlocked;
        poll(entries.data(), entries.size(), -1);
      }
      eventfd_t rings;
      if (entries.back().revents) eventfd_read(bell.fd, &rings);
      for (size_t i = 0; i < peers.size(); ++i) {
        if (!entries[i].revents) continue;
        peers[i].write_some();
        peers[i].read_some();
      }
      announce();
    }
  }

  std::deque<Peer> peers;
  Descriptor bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  bool closed = false;
};

Mesh::Mesh(u64 key, u32 size, u32 rank, Deadline deadline) : state_(std::make_shared<State>()) {
  state_->peers.resize(size);
  state_->connect_all(key, rank, deadline);
  std::thread([state = state_] { state->run(); }).detach();
}

Mesh::~Mesh() {
  state_->closed = true;
  eventfd_write(state_->bell.fd, 1);
}

void Mesh::post(u32 rank, u64 channel, std::string message) {
  Peer& peer = state_->peers[rank];
  Frame frame{channel, message.size()};
  peer.outbox.push_back(
      std::move(message.insert(0, reinterpret_cast<char*>(&frame), sizeof frame)));
  peer.write_some();
  if (!peer.outbox.empty()) eventfd_write(state_->bell.fd, 1);
}

bool Mesh::flushed(u32 peer) const {
  return state_->peers[peer].outbox.empty();
}

std::deque<std::string>& Mesh::inbox(u32 peer, u64 channel) {
  return state_->peers[peer].inboxes[channel];
}

}  // namespace fake
