// The descriptors that the ranks of a node have posted for one collective.
#pragma once

#include "driver/host/collectives/group.h"
#include "driver/host/collectives/link_faults.h"
#include "driver/host/collectives/reduce.h"

namespace npu::host {

// Ranks are those of the group. Only post() may be called before the first barrier.
class Descriptors {
 public:
  Descriptors(Group& group, const driver::Operation& operation, const LinkFaults& links)
      : group_(group), operation_(operation), links_(links), signature_(Signature::of(operation)) {}

  void post();
  // Throws unless the node's ranks agree.
  void verify() const;
  // Whether no rank needs to wait for the others to finish reading.
  bool all_have_payloads() const;

  // About how many bytes of buffers the node's ranks have in this collective.
  size_t footprint() const { return footprint_; }
  const Signature& signature() const { return signature_; }
  // Elements that a local source offers to any rank, and a local destination expects from any.
  uint64_t offered(int source, int destination) const;
  uint64_t expected(int destination, int source) const;
  const std::byte* input(int source, int destination) const;
  // The result of a local rank, for collectives with one output.
  const std::byte* output(int rank) const;

  // Reduces elements [begin, begin + count) of what the local ranks offer to `destination`.
  // A partial result is wide and is not divided.
  void reduce(int destination, uint64_t begin, uint64_t count, void* result, bool partial) const;
  // The job that finishes this collective's reduction, with its buffers left to fill in.
  ReduceJob last_reduction(uint64_t count) const;

  // Errors, worded for any rank that reads them.
  Error mismatch(const std::string& detail) const;
  Error count_mismatch(int source, uint64_t offered, int destination, uint64_t expected) const;

 private:
  Descriptor& of(int rank) const {
    return group_.control().descriptor(group_.topology().slot_of[rank], number_);
  }
  std::string list_calls() const;

  Group& group_;
  const driver::Operation& operation_;
  const LinkFaults& links_;
  const Signature signature_;
  uint64_t number_ = 0;
  size_t footprint_ = 0;
};

}  // namespace npu::host
