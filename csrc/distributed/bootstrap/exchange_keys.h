// What the ranks of a TreeExchange keep in the store. An empty value counts as absent.
#pragma once

#include "distributed/bootstrap/authenticated_store.h"
#include "util/text.h"

namespace npu::hccl::exchange_keys {

// A random nonce, from when the rank comes until it answers its children.
inline std::string greeting(int rank) {
  return concat("greeting/", rank);
}

// A child's nonce, the group's size as it sees it, and the texts of all that it speaks for.
inline std::string report(const std::string& parent_nonce, int child) {
  return concat(parent_nonce, "/report/", child);
}

// Rank 0's nonce, and the answers for all that the child speaks for.
inline std::string answer(const std::string& child_nonce) {
  return child_nonce + "/answer";
}

// What many ranks read, once.
inline std::string common(const std::string& token) {
  return token + "/common";
}

// All that the child speaks for are done with the store.
inline std::string done(const std::string& child_nonce) {
  return child_nonce + "/done";
}

// The latest roll call.
inline constexpr const char* kRoll = "roll";

// Empty if the key is absent or not signed.
inline std::string read(const AuthenticatedStore& store, const std::string& key) {
  return store.has({key}) ? store.look_up(key).value_or("") : "";
}

}  // namespace npu::hccl::exchange_keys
