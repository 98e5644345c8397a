// The watchdog thread never takes the GIL. What needs Python goes over a socket to a Python thread:
// callbacks for incidents, and stacks.
#pragma once

#include <functional>

#include "distributed/call_site.h"
#include "distributed/watchdog/files.h"
#include "driver/os.h"

namespace npu::watchdog {

// Supplied by the bindings. A C++ program needs none.
struct PythonHooks {
  struct StackDump {
    int signal;  // Makes faulthandler write all threads' stacks, without the GIL,
    int file;    // to this descriptor. Both are -1 if that is not available.
  };

  // Called on the thread that makes an operation.
  hccl::CallSite (*call_site)() = nullptr;
  // Takes over `socket`. `board` is empty unless this is its node's first rank.
  std::function<StackDump(int socket, const std::string& board)> start_service;
};

PythonHooks& python_hooks();
// Of the calling thread; empty without Python.
hccl::CallSite call_site();

// Used only by the watchdog thread, once it is made.
class PythonLink {
 public:
  explicit PythonLink(const std::string& board);

  void send(const std::string& message) const;
  // The latest stacks while they are wanted, and otherwise nothing.
  const std::string& stacks(bool is_wanted, double elapsed);

 private:
  std::string dump_without_gil() const;

  Fd socket_;
  PythonHooks::StackDump dump_{-1, -1};
  std::string stacks_;
  double since_wanted_ = 1e9;
  double since_asked_ = 1e9;
  bool is_asking_ = false;
};

}  // namespace npu::watchdog
