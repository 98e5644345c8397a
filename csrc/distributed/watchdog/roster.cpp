#include "distributed/watchdog/roster.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "driver/os.h"
#include "driver/settings.h"

namespace npu::watchdog {
namespace {

struct Card {
  std::string node, host;
  int pid = 0;
  bool hosts_store = false;
  NPU_FIELDS(node, host, pid, hosts_store)
};

bool listens_on(uint16_t port) {
  for (const auto& [file, inode] : open_sockets()) {
    sockaddr_in6 address{};  // The port is at the same place for IPv4.
    int listens = 0;
    socklen_t address_size = sizeof(address), flag_size = sizeof(listens);
    if (getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size) == 0 && listens != 0 &&
        getsockname(file, reinterpret_cast<sockaddr*>(&address), &address_size) == 0 &&
        address.sin6_family != AF_UNIX && ntohs(address.sin6_port) == port) {
      return true;
    }
  }
  return false;
}

}  // namespace

Roster Roster::gather(hccl::Rendezvous& meeting, const c10::intrusive_ptr<c10d::Store>& store,
                      const std::vector<int>& global_ranks, int rank) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const auto root = prefixed ? prefixed->getUnderlyingNonPrefixStore() : store;
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(root.get());
  const Card mine{node_identity(), host_name(), getpid(), tcp && listens_on(tcp->getPort())};

  Roster roster{};
  std::map<std::string, int> nodes;
  for (const std::string& text : meeting.all_gather(serialize(mine))) {
    const Card card = parse<Card>(text);
    const int node = nodes.try_emplace(card.node, static_cast<int>(nodes.size())).first->second;
    roster.members.push_back({global_ranks[roster.members.size()], node, card.host, card.pid});
    if (card.hosts_store) roster.store.ranks.push_back(roster.members.back().rank);
  }
  roster.job = meeting.token();
  roster.self = roster.members[rank];
  roster.nodes = static_cast<int>(nodes.size());
  roster.hosts_store = mine.hosts_store;
  roster.store.address = tcp ? concat(tcp->getHost(), ":", tcp->getPort()) : "its file or server";
  if (roster.store.ranks.empty() && settings::text("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    for (const Member& member : roster.members) {
      if (member.node == 0) roster.store.ranks.push_back(member.rank);
    }
  }
  return roster;
}

std::vector<int> Roster::local_ranks() const {
  std::vector<int> ranks;
  for (const Member& member : members) {
    if (member.node == self.node) ranks.push_back(member.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

diagnosis::RankState blank_state(const Roster::Member& member, const char* state) {
  diagnosis::RankState blank;
  blank.rank = member.rank;
  blank.node = member.node;
  blank.host = member.host;
  blank.pid = member.pid;
  blank.state = state;
  return blank;
}

}  // namespace npu::watchdog
