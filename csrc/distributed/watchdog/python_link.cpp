#include "distributed/watchdog/python_link.h"

#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

namespace npu::watchdog {
namespace {

constexpr size_t kLongestStacks = 16 << 10;
constexpr double kStackLife = 1;
// Running Python code hands the GIL over within milliseconds. If it takes this long, its holder is
// inside one call, so no stack is changing and they can be read without it.
constexpr double kGilPatience = 0.5;

// faulthandler lists the main thread last, and the service's thread with the others.
std::string main_thread_first(std::string_view dump) {
  std::string text;
  while (!dump.empty()) {
    const size_t gap = dump.rfind("\n\n");
    const std::string_view thread = dump.substr(gap == dump.npos ? 0 : gap + 2);
    if (thread.find("watchdog/_service.py") == thread.npos)
      text += concat(thread, thread.ends_with('\n') ? "" : "\n");
    dump = dump.substr(0, gap == dump.npos ? 0 : gap);
  }
  return text.substr(0, kLongestStacks);
}

}  // namespace

PythonHooks& python_hooks() {
  static auto& hooks = *new PythonHooks;
  return hooks;
}

hccl::CallSite call_site() {
  const auto find = python_hooks().call_site;
  return find == nullptr ? hccl::CallSite() : find();
}

PythonLink::PythonLink(const std::string& board) {
  if (!python_hooks().start_service) return;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
    throw system_error("open a socket pair");
  socket_ = Fd(ends[0], "");
  dump_ = python_hooks().start_service(ends[1], board);
}

void PythonLink::send(const std::string& message) const {
  if (socket_) ::send(socket_.get(), message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

const std::string& PythonLink::stacks(bool is_wanted, double elapsed) {
  since_wanted_ = is_wanted ? 0 : since_wanted_ + elapsed;
  since_asked_ += elapsed;
  if (since_wanted_ > kStackLife) {
    is_asking_ = false;
    return stacks_.erase();
  }
  std::string answer(kLongestStacks, '\0');
  for (ssize_t size;
       (size = recv(socket_.get(), answer.data(), answer.size(), MSG_DONTWAIT)) > 0;) {
    // A late answer is of some other moment.
    if (is_asking_) stacks_ = answer.substr(0, size);
    is_asking_ = false;
  }
  if (is_asking_ && since_asked_ >= kGilPatience) {
    stacks_ = dump_without_gil();
    is_asking_ = false;
  } else if (!is_asking_ && since_asked_ >= kStackLife) {
    send("stacks");
    is_asking_ = true;
    since_asked_ = 0;
  }
  return stacks_;
}

std::string PythonLink::dump_without_gil() const {
  struct sigaction action{};
  if (dump_.signal < 0 || sigaction(dump_.signal, nullptr, &action) != 0 ||
      action.sa_handler == SIG_DFL || ftruncate(dump_.file, 0) != 0 ||
      lseek(dump_.file, 0, SEEK_SET) != 0) {
    return "";
  }
  pthread_kill(pthread_self(), dump_.signal);  // On this thread, so no other is interrupted.
  std::string dump(64 * kLongestStacks, '\0');
  dump.resize(std::max<ssize_t>(pread(dump_.file, dump.data(), dump.size(), 0), 0));
  return main_thread_first(dump);
}

}  // namespace npu::watchdog
