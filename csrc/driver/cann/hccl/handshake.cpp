#include "driver/cann/hccl/handshake.h"

#include <bit>

#include "driver/cann/abi/hccl.h"

namespace npu::cann {
namespace {

constexpr size_t kHeaderRoom = 512;

uint64_t* allocate_headers(Device& device) {
  if (void* memory = device.allocate(2 * kHeaderRoom)) return static_cast<uint64_t*>(memory);
  throw framework_error(Code::kMemory, "NPU out of memory. None is left for a pair of ranks.");
}

}  // namespace

bool Handshake::is_possible(const Device& device) {
  // Later generations have more digits, as in Ascend910B1 and Ascend910_9391.
  const std::string chip = device.name(), family = "Ascend910";
  const bool is_first_generation =
      chip.starts_with(family) && chip.find_first_of("0123456789", family.size()) == chip.npos;
  return !is_first_generation && aclrtValueWrite.exists() && aclrtValueWait.exists();
}

Handshake::Handshake(Device& device, std::string group, int sender, int receiver)
    : device_(device),
      group_(std::move(group)),
      sender_(sender),
      receiver_(receiver),
      own_(allocate_headers(device)),
      gathered_(own_ + kHeaderRoom / sizeof(uint64_t)) {}

Handshake::~Handshake() {
  if (device_.is_inherited()) return;
  device_.bind();
  aclrtFree.unchecked(own_);
}

void Handshake::enqueue(const driver::Operation& transfer, const Endpoint& endpoint,
                        Stream& stream) {
  ++number_;
  const Header header{.count = *even_count(transfer),
                      .number = number_,
                      .tag = transfer.tag,
                      .dtype = std::hash<std::string_view>()(transfer.dtype.name),
                      .number_again = number_};
  {
    const std::lock_guard lock(mutex_);
    dtypes_.try_emplace(header.dtype, transfer.dtype);
  }
  const auto words = std::bit_cast<Words>(header);
  for (size_t i = 0; i < words.size(); ++i)
    device_.run(aclrtValueWrite, own_ + i, words[i], 0, stream.handle());
  HcclAllGather(own_, gathered_, sizeof(header), HcclType::kInt8, endpoint.communicator,
                stream.handle());
  uint64_t* const theirs = gathered_ + (1 - endpoint.rank) * words.size();
  for (size_t i = 0; i < words.size(); ++i)
    device_.run(aclrtValueWait, theirs + i, words[i], kUntilEqual, stream.handle());
}

void Handshake::watch(const std::shared_ptr<LaunchStatus>& latest) {
  const std::lock_guard lock(mutex_);
  latest_ = latest;
}

std::optional<Error> Handshake::mismatch() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<LaunchStatus> latest = latest_.lock();
  lock.unlock();
  if (!latest || latest->has_ended()) return std::nullopt;
  Header headers[2];
  try {
    if (!device_.run(aclrtMemcpy, headers, sizeof(headers), gathered_, sizeof(headers),
                     copy_code(driver::CopyKind::kDeviceToHost))) {
      return std::nullopt;
    }
  } catch (const Error&) {
    return std::nullopt;  // A card that cannot say leaves the transfer to its deadline.
  }
  const auto& [sent, expected] = headers;
  const bool is_whole = sent.number == sent.number_again && sent.number == expected.number &&
                        sent.number == expected.number_again;
  if (!is_whole || sent == expected) return std::nullopt;
  return dist_error(Code::kHccl, "Transfer mismatch: a send and its receive disagree in group '",
                    group_, "'.\n  rank ", sender_, " called send", describe(sent), "\n  rank ",
                    receiver_, " called recv", describe(expected),
                    "\nSends and receives between two ranks match in the order they are made, and ",
                    "each pair needs the same size, dtype and tag.");
}

std::string Handshake::describe(const Header& header) {
  const std::lock_guard lock(mutex_);
  const auto known = dtypes_.find(header.dtype);
  return concat("(", uint64_t{header.count}, " x ",
                known == dtypes_.end() ? "another dtype" : known->second.name,
                header.tag == 0 ? "" : concat(", tag ", int64_t{header.tag}), ")");
}

}  // namespace npu::cann
