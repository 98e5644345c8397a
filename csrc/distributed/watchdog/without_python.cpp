#include "distributed/watchdog/without_python.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "util/error.h"
#include "util/settings.h"
#include "util/thread.h"

namespace npu::watchdog {
namespace {

using nlohmann::json;

constexpr const char* kCommand = "torch-npu-watchdog";

// Bound and not listening, so that only the monitor can take it.
int reserve_port() {
  static auto& reserved = *new Fd;
  reserved = Fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket");
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof(address);
  const int on = 1;
  if (bind(reserved.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      setsockopt(reserved.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      getsockname(reserved.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    throw system_error("reserve a port");
  }
  return ntohs(address.sin_port);
}

Path boards_folder() {
  struct statvfs space{};
  const bool has_room = statvfs("/dev/shm", &space) == 0 && access("/dev/shm", W_OK) == 0 &&
                        space.f_blocks * space.f_frsize >= (size_t{32} << 20);
  return private_folder(has_room ? "/dev/shm" : temporary_directory(), "boards");
}

// That of the environment which this library is installed in, or else the one on PATH.
Path monitor_command() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&monitor_command), &library);
  for (Path folder = std::filesystem::weakly_canonical(library.dli_fname);
       folder.has_relative_path(); folder = folder.parent_path()) {
    if (access((folder / "bin" / kCommand).c_str(), X_OK) == 0) return folder / "bin" / kCommand;
  }
  return kCommand;
}

void start_monitor(std::string board) {
  std::string command = monitor_command(), subcommand = "monitor";
  char* const arguments[] = {command.data(), subcommand.data(), board.data(), nullptr};
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);  // It must outlive a killed rank.
  pid_t pid = 0;
  errno = posix_spawnp(&pid, command.c_str(), nullptr, &attributes, arguments, environ);
  posix_spawnattr_destroy(&attributes);
  if (errno != 0) throw system_error("start " + command);
  start_thread("hccl-reaper", [pid] { waitpid(pid, nullptr, 0); }).detach();
}

// Tells each rank the number of its node, and only the node's first rank the roster.
hccl::TreeExchange::Decision assign_nodes(const std::vector<int>& global_ranks,
                                          const std::vector<std::string>& texts) {
  std::vector<json> members;
  for (const std::string& text : texts) members.push_back(json::parse(text));
  const bool is_one_machine = std::ranges::all_of(
      members, [&](const json& member) { return member["machine"] == members[0]["machine"]; });

  hccl::TreeExchange::Decision decision;
  json nodes = json::array();
  std::map<json, size_t> numbers;
  for (size_t rank = 0; rank < members.size(); ++rank) {
    const json& member = members[rank];
    const auto [entry, is_new] = numbers.try_emplace(member["node"], nodes.size());
    if (is_new) {
      nodes.push_back({{"host", member["host"]},
                       {"address", is_one_machine ? "127.0.0.1" : member["address"]},
                       {"port", member["port"]}});
    }
    nodes[entry->second]["ranks"].push_back(global_ranks[rank]);
    nodes[entry->second]["pids"].push_back(member["pid"]);
    decision.answers.push_back({concat(entry->second), /*reads_common=*/is_new});
  }
  const json roster = {{"salt", hccl::random_token() + hccl::random_token()}, {"nodes", nodes}};
  decision.common = roster.dump();
  return decision;
}

}  // namespace

Placement start_job(const hccl::GroupIdentity& group, hccl::Rendezvous& rendezvous) {
  const json mine = {
      {"node", node_identity()}, {"machine", loopback_identity()},
      {"host", host_name()},     {"address", settings::text("HCCL_IF_IP").value_or(host_name())},
      {"port", reserve_port()},  {"pid", getpid()}};
  const auto [job, answer, common] = rendezvous.exchange(
      mine.dump(), [&](const auto& texts) { return assign_nodes(group.global_ranks, texts); });
  const size_t node = json::parse(answer);
  const Path board = boards_folder() / concat(job, "-node", node);
  create_folders(board);
  if (mkfifo((board / "wake").c_str(), S_IRUSR | S_IWUSR) != 0 && errno != EEXIST)
    throw system_error("create the status board");
  if (!common.empty()) {
    json roster = json::parse(common);
    roster.update({{"job", job}, {"node", node}});
    write_whole(board / "roster.json", roster.dump());
    start_monitor(board);
  }
  return {board, group.global_ranks};
}

}  // namespace npu::watchdog
