// Which of HcclAlltoAll and HcclAlltoAllV a group's members call. They must all make the same one,
// but a rank that is given sizes cannot tell from them what the others were given.
//
// At a dtype's first all-to-all they vote on the store. If none gave sizes, that dtype is "even":
// before each of its calls the ranks gather on the card how they split. One without sizes goes on
// to HcclAlltoAll at once, and only one with sizes waits to read the result. When all have sizes,
// all have read that, and the dtype stops being even for good.
//
// Only the thread that launches uses it, and a group has one launch at a time.
#pragma once

#include <array>

#include "driver/api/communicator.h"
#include "driver/cann/runtime/device.h"

namespace npu::cann {

class AllToAllChoice {
 public:
  // The spec must outlive it.
  AllToAllChoice(Device& device, const driver::GroupSpec& spec) : device_(device), spec_(spec) {}
  AllToAllChoice(const AllToAllChoice&) = delete;
  ~AllToAllChoice();

  // Nothing before the dtype's vote.
  std::optional<bool> is_even(const driver::DType& dtype) const;
  size_t vote_count() const { return is_even_.size(); }
  void note_vote(const driver::DType& dtype, bool is_even);

  // For an even dtype: the all-gather that tells the others how this rank splits.
  const driver::Operation& announcement(const driver::Operation& all_to_all) const;
  // Once that has run: whether to call HcclAlltoAll. Throws if neither call would do.
  bool read_announcements(const driver::DType& dtype);

 private:
  enum Split : int32_t { kNoSizes, kEqualSizes, kUnequalSizes, kSplitCount };

  void make_announcements();

  Device& device_;
  const driver::GroupSpec& spec_;
  std::map<std::string, bool> is_even_;  // By the dtype's name.
  void* memory_ = nullptr;               // On the device: each Split, and then those of all ranks.
  std::array<driver::Operation, kSplitCount> announcements_;
};

}  // namespace npu::cann
