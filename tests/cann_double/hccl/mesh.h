// Messages between ranks, over abstract Unix sockets, which leave nothing behind. A thread of the
// mesh reads, and writes what does not go at once, so no caller blocks. It never reports a peer
// that has gone: that peer's messages just do not come.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "core/call.h"

namespace fake {

class Mesh {
 public:
  // Blocks until all `size` ranks have come with this key.
  Mesh(u64 key, u32 size, u32 rank, Deadline deadline);
  ~Mesh();

  void post(u32 peer, u64 channel, std::string message);
  // Whether all that was posted has left this process.
  bool flushed(u32 peer) const;
  std::deque<std::string>& inbox(u32 peer, u64 channel);

  std::map<u64, u64> splits;  // How often each sub-communicator has been made.

 private:
  struct State;
  std::shared_ptr<State> state_;  // Shared with the thread.
};

}  // namespace fake
