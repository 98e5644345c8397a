#include "driver/host/collectives/peer_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "util/error.h"

namespace npu::host {
namespace {

Fd open_socket() {
  return {socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a Unix socket"};
}

// Calls bind or connect.
int call_with_address(int (*call)(int, const sockaddr*, socklen_t), const Fd& socket,
                      const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

bool is_same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool wait_readable(const Fd& socket, Deadline deadline) {
  using namespace std::chrono;
  do {
    const auto left = std::clamp<Clock::duration>(deadline - Clock::now(), {}, seconds(1));
    pollfd request{socket.get(), POLLIN, 0};
    if (poll(&request, 1, static_cast<int>(ceil<milliseconds>(left).count())) > 0) return true;
  } while (Clock::now() < deadline);
  return false;
}

// A number, with room for one descriptor.
struct MessageHeader {
  int number = 0;
  iovec body{&number, sizeof(number)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};

  MessageHeader() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof(control);
  }
};

}  // namespace

PeerSocket PeerSocket::connect(const std::string& address) {
  Fd socket = open_socket();
  if (call_with_address(::connect, socket, address) != 0) {
    throw system_error("reach a rank on this node, which may have exited");
  }
  if (!is_same_user(socket)) {
    throw dist_error(Code::kPermission, "A process of another user answered in place of a rank.");
  }
  return PeerSocket(std::move(socket));
}

void PeerSocket::send(int number, const Fd& file) const {
  MessageHeader envelope;
  envelope.number = number;
  if (file) {
    cmsghdr* attachment = CMSG_FIRSTHDR(&envelope.header);
    attachment->cmsg_level = SOL_SOCKET;
    attachment->cmsg_type = SCM_RIGHTS;
    attachment->cmsg_len = CMSG_LEN(sizeof(int));
    const int descriptor = file.get();
    std::memcpy(CMSG_DATA(attachment), &descriptor, sizeof(descriptor));
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL) < 0 && errno != EPIPE &&
      errno != ECONNRESET) {
    throw system_error("share memory with a rank on this node");
  }
}

std::optional<PeerSocket::PeerMessage> PeerSocket::receive(Deadline deadline) const {
  if (!wait_readable(socket_, deadline)) return std::nullopt;
  MessageHeader envelope;
  ssize_t received = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  // A peer that left notes unread reports a reset once, ahead of the notes that it sent.
  if (received < 0 && errno == ECONNRESET) {
    received = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  }
  if (received <= 0) return std::nullopt;
  if (envelope.header.msg_flags & MSG_CTRUNC) {
    errno = EMFILE;
    throw system_error("receive shared memory");
  }
  PeerMessage note{envelope.number, {}};
  if (const cmsghdr* attachment = CMSG_FIRSTHDR(&envelope.header)) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(attachment), sizeof(descriptor));
    note.file = Fd(descriptor, "receive shared memory");
  }
  return note;
}

bool PeerSocket::peer_gone() const {
  pollfd request{socket_.get(), 0, 0};
  return poll(&request, 1, 0) > 0;
}

void PeerSocket::hang_up() const {
  if (socket_) shutdown(socket_.get(), SHUT_RDWR);
}

PeerListener::PeerListener() : socket_(open_socket()) {
  std::random_device random;
  address_ = concat("torch_npu-", getpid(), "-", std::hex, random(), random(), random());
  if (call_with_address(::bind, socket_, address_) != 0 || listen(socket_.get(), SOMAXCONN) != 0) {
    throw system_error("listen on a Unix socket");
  }
}

std::optional<PeerSocket> PeerListener::accept(Deadline deadline) const {
  while (wait_readable(socket_, deadline)) {
    Fd peer(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK),
            "accept a rank on this node");
    if (is_same_user(peer)) return PeerSocket(std::move(peer));
    if (Clock::now() >= deadline) break;
  }
  return std::nullopt;
}

}  // namespace npu::host
