// Compares a send with its receive. HCCL has no tags, and compares sizes only in a pair's first
// transfer.
//
// Before the data, both ends gather a header from each other, and each stream waits on the card
// until the two are equal. So the host takes no part in a good transfer, and a bad one moves
// nothing: it stays where it is until mismatch() has found it and the group's work is aborted.
#pragma once

#include <array>

#include "driver/cann/hccl/calls.h"
#include "driver/cann/hccl/launch_status.h"

namespace npu::cann {

// One for each sender and receiver.
class Handshake {
 public:
  // Older releases and first-generation cards cannot make a stream wait for a value.
  static bool is_possible(const Device& device);

  // The ranks are global.
  Handshake(Device& device, std::string group, int sender, int receiver);
  Handshake(const Handshake&) = delete;
  ~Handshake();

  // Under the HCCL lock, ahead of the transfer.
  void enqueue(const driver::Operation& transfer, const Endpoint& endpoint, Stream& stream);
  // Names the latest transfer, so that an idle pair costs mismatch() nothing.
  void watch(const std::shared_ptr<LaunchStatus>& latest);
  // From any thread.
  std::optional<Error> mismatch();

 private:
  // Each word ends in the transfer's number, which tells a half-written pair from a mismatch.
  struct Header {
    uint64_t count : 56;
    uint64_t number : 8;
    int64_t tag : 32;
    uint64_t dtype : 24;  // A hash of its name.
    uint64_t number_again : 8;

    bool operator==(const Header&) const = default;
  };
  using Words = std::array<uint64_t, 2>;

  std::string describe(const Header& header);

  Device& device_;
  const std::string group_;
  const int sender_, receiver_;
  uint64_t* const own_;  // Device memory, as is the next.
  uint64_t* const gathered_;
  uint8_t number_ = 0;

  std::mutex mutex_;
  std::weak_ptr<LaunchStatus> latest_;
  std::map<uint32_t, driver::DType> dtypes_;  // Those that this end has used, by hash.
};

}  // namespace npu::cann
