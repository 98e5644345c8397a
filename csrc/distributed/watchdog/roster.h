// Who is in a job, and where. The members exchange it when the job's first group is made.
#pragma once

#include "distributed/diagnosis/snapshot.h"
#include "distributed/rendezvous.h"

namespace npu::watchdog {

struct Roster {
  struct Member {
    int rank;
    int node;
    std::string host;
    int pid;
  };

  // Blocks until all have called it.
  static Roster gather(hccl::Rendezvous& meeting, const c10::intrusive_ptr<c10d::Store>& store,
                       const std::vector<int>& global_ranks, int rank);

  std::vector<int> local_ranks() const;

  std::string job;  // A token that no other attempt of any job has.
  std::vector<Member> members;
  Member self;
  int nodes;
  diagnosis::StoreState store;
  bool hosts_store;
};

// A rank of which nothing is known but who it is.
diagnosis::RankState blank_state(const Roster::Member& member, const char* state);

}  // namespace npu::watchdog
