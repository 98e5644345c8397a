// Unix sockets between the ranks of a node. They carry file descriptors, and their closing tells
// that a peer has gone. Addresses are abstract, so nothing is left in the file system.
#pragma once

#include <optional>
#include <string>

#include "driver/host/runtime/futex_condition.h"
#include "util/os.h"

namespace npu::host {

class PeerSocket {
 public:
  struct PeerMessage {
    int number;
    Fd file;
  };

  PeerSocket() = default;
  // Throws unless the other end is a process of this user.
  static PeerSocket connect(const std::string& address);

  // To a peer that has gone, this does nothing: whoever waits for that peer finds out.
  void send(int number, const Fd& file = {}) const;
  // Nothing if the deadline came first or the peer has gone.
  std::optional<PeerMessage> receive(Deadline deadline) const;
  bool peer_gone() const;
  // Shows the peer that this end has gone. Other threads may still be using the socket.
  void hang_up() const;

 private:
  friend class PeerListener;
  explicit PeerSocket(Fd socket) : socket_(std::move(socket)) {}

  Fd socket_;
};

class PeerListener {
 public:
  PeerListener();

  const std::string& address() const { return address_; }
  // Turns other users' processes away. Nothing if the deadline came first.
  std::optional<PeerSocket> accept(Deadline deadline) const;

 private:
  std::string address_;
  Fd socket_;
};

}  // namespace npu::host
