// Finds out whom a TreeExchange waits for, from what its ranks have left in the store.
#pragma once

#include "distributed/bootstrap/authenticated_store.h"

namespace npu::hccl {

struct Roll {
  std::vector<int> missing;            // None if all have come, and one has stopped since.
  std::vector<int> with_other_secret;  // Among the first few of those.
};

// It goes down only those branches that have not reported. Ranks that ask at about the same time
// share one call, since with many missing each would cost as much as the whole exchange.
Roll call_roll(AuthenticatedStore& store, int rank, int size);

// Those of a rank's parent and children whose greeting is signed with another secret.
std::vector<int> neighbours_with_other_secret(const AuthenticatedStore& store, int rank, int size);

}  // namespace npu::hccl
