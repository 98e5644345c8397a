#include "driver/cann/links.h"

#include <thread>

#include "driver/os.h"
#include "driver/settings.h"

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Operation;

constexpr size_t kScratchBytes = 512;
constexpr auto kPollSlice = std::chrono::milliseconds(50);
constexpr int kRemarkShift = 32;
constexpr uint32_t kVectorCores = 3;

// The link that was made from the rank table, by device.
std::shared_ptr<Link> world_link(int device, const std::shared_ptr<Link>& made = nullptr) {
  static std::mutex mutex;
  static auto& worlds = *new std::map<int, std::weak_ptr<Link>>;
  const std::lock_guard lock(mutex);
  if (made) worlds[device] = made;
  const auto world = worlds[device].lock();
  return world && world->handle() != nullptr ? world : nullptr;
}

uint32_t read_pair_megabytes() {
  const int64_t given = settings::integer("P2P_HCCL_BUFFSIZE", 0, INT32_MAX).value_or(0);
  return given > 0 ? given : 20;
}

}  // namespace

Links::Links(Device& device, driver::GroupSpec spec, std::shared_ptr<driver::Bulletin> bulletin,
             std::optional<std::string> rank_table)
    : device_(device),
      spec_(std::move(spec)),
      bulletin_(std::move(bulletin)),
      rank_table_(std::move(rank_table)),
      config_(make_config(spec_.config)),
      pair_megabytes_(read_pair_megabytes()),
      scratch_(device.allocate(kScratchBytes)) {
  if (scratch_ == nullptr)
    throw framework_error(Code::kMemory, "NPU out of memory. None is left for a process group.");
}

Links::~Links() {
  destroy(/*in_use=*/false);
  device_.bind();
  aclrtFree.unchecked(scratch_);
}

Links::Ends Links::ends_of(const Operation& operation) const {
  if (operation.kind == Kind::kSend) return {spec_.rank, operation.peer};
  return operation.kind == Kind::kRecv ? Ends{operation.peer, spec_.rank} : kAll;
}

bool Links::is_connected(const Operation& operation) {
  const std::lock_guard lock(mutex_);
  if (!is_transfer(operation.kind)) return routes_.contains(route_of(operation));
  return operation.peer == spec_.rank || peers_.contains(operation.peer);
}

void Links::connect(const Operation& operation) {
  if (is_connected(operation)) return;
  if (is_transfer(operation.kind)) {
    // Both directions now, since the peer may be starting with the other one.
    const auto [low, high] = std::minmax(spec_.rank, operation.peer);
    for (const Ends& ends : {Ends{low, high}, Ends{high, low}}) {
      make_link(ends);
      try_link(ends);
    }
    const std::lock_guard lock(mutex_);
    peers_.insert(operation.peer);
  } else {
    if (handle() == nullptr) make_link(kAll);
    // Not by the route itself, so that ranks that disagree reach HCCL, which refuses them at once.
    meet(concat(name_of(operation.kind), "/", routes_.size()), std::ssize(spec_.global_ranks));
    const std::lock_guard lock(mutex_);
    routes_.insert(route_of(operation));
  }
}

void Links::check_not_cancelled() const {
  if (is_cancelled_) throw dist_error(Code::kUnavailable, "Group '", spec_.name, "' has ended.");
}

void Links::poll(const std::function<bool()>& is_done) const {
  for (driver::Timeout pause = std::chrono::microseconds(200);;
       pause = std::min<driver::Timeout>(2 * pause, kPollSlice)) {
    check_not_cancelled();
    if (is_done()) return;
    std::this_thread::sleep_for(pause);
  }
}

// Returns the sum of the members' remarks.
int64_t Links::meet(const std::string& key, int size, int64_t remark) {
  int64_t total = bulletin_->add(key, 1 + (remark << kRemarkShift));
  poll([&] {
    return static_cast<int32_t>(total) >= size ||
           static_cast<int32_t>(total = bulletin_->add(key, 0)) >= size;
  });
  return total >> kRemarkShift;
}

std::unique_lock<std::timed_mutex> Links::take_turn() {
  std::unique_lock turn(device_.hccl_mutex(), std::defer_lock);
  poll([&] { return turn.try_lock(); });
  return turn;
}

void Links::make_link(Ends ends) {
  const bool is_pair = ends != kAll;
  const std::vector<int>& everyone = spec_.global_ranks;
  const std::vector<int> members =
      is_pair ? std::vector{everyone[ends.first], everyone[ends.second]} : everyone;
  const int size = std::ssize(members), rank = is_pair ? spec_.rank == ends.second : spec_.rank;
  const std::string key = concat("link/", ends.first, "/", ends.second);
  HcclConfig config = config_;
  if (is_pair) {
    config.buffer_megabytes = pair_megabytes_;
    config.name[0] = config.buffer_name[0] = '\0';
    // Communicators that run side by side cannot plan on the vector cores.
    if (config.expansion_mode == kVectorCores) config.expansion_mode = 0;
  }

  const std::string place = concat(key, "/", node_identity(), "/", device_.physical_id());
  bulletin_->add(place, 1);
  const std::shared_ptr<Link> world = world_link(device_.index());
  const bool splits = meet(key, size, world != nullptr) == size && (is_pair || !spec_.is_world);
  if (bulletin_->add(place, 0) > 1) {
    throw dist_error(Code::kUnavailable, "Rank ", everyone[spec_.rank], " shares device ",
                     device_.physical_id(), " with another rank of group '", spec_.name,
                     "'. Call torch.npu.set_device(local_rank) on each rank.");
  }

  std::shared_ptr<Link> link;
  if (rank_table_ && !is_pair) {
    const auto turn = take_turn();
    world_link(device_.index(), link = std::make_shared<Link>(device_, *rank_table_, rank, config));
  } else if (splits) {
    const uint64_t id = std::hash<std::string>()(bulletin_->name() + key) >> 1;
    const auto turn = take_turn();
    link = std::make_shared<Link>(world, members, rank, id, config);
  } else {
    RootInfo root{};
    if (rank == 0) {
      const auto turn = take_turn();
      device_.bind();
      HcclGetRootInfo(&root);
      bulletin_->post(key + "/root", {root.bytes, sizeof(root.bytes)});
    } else {
      poll([&] {
        return bulletin_->read(key + "/root").copy(root.bytes, sizeof(root.bytes)) ==
               sizeof(root.bytes);
      });
    }
    const auto turn = take_turn();
    link = std::make_shared<Link>(device_, root, rank, size, config);
    if (rank == 0) bulletin_->post(key + "/root", "");
  }
  const std::lock_guard lock(mutex_);
  links_[ends] = std::move(link);
}

// HCCL connects a pair at its first transfer, and blocks meanwhile.
void Links::try_link(Ends ends) {
  const bool sends = ends.first == spec_.rank;
  Operation transfer{.kind = sends ? Kind::kSend : Kind::kRecv,
                     .peer = sends ? ends.second : ends.first};
  (sends ? transfer.inputs
         : transfer.outputs) = {{static_cast<char*>(scratch_) + kScratchBytes / 2, 1}};
  Stream stream(device_);
  {
    const auto turn = take_turn();
    enqueue(transfer, endpoint_for(transfer), stream);
  }
  poll([&] { return stream.synchronize(kPollSlice); });
}

Endpoint Links::endpoint_for(const Operation& operation) {
  const std::lock_guard lock(mutex_);
  check_not_cancelled();
  const Handle link = links_.at(ends_of(operation))->handle();
  if (is_transfer(operation.kind)) return {link, operation.kind == Kind::kRecv, 2, scratch_};
  return {link, spec_.rank, static_cast<int>(spec_.global_ranks.size()), scratch_};
}

Handle Links::handle() {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(kAll);
  return found == links_.end() ? nullptr : found->second->handle();
}

std::vector<std::shared_ptr<Link>> Links::all() {
  std::vector<std::shared_ptr<Link>> links;
  const std::lock_guard lock(mutex_);
  for (const auto& [ends, link] : links_) links.push_back(link);
  return links;
}

std::optional<Error> Links::error() {
  const std::unique_lock turn(device_.hccl_mutex(), std::try_to_lock);
  if (!turn || is_cancelled_ || !HcclGetCommAsyncError.exists()) return std::nullopt;
  device_.bind();
  for (const auto& link : all()) {
    int32_t result = 0;
    if (HcclGetCommAsyncError.unchecked(link->handle(), &result) != 0 || result == 0) continue;
    return vendor_error(Library::kCollectives,
                        concat("An operation of group '", spec_.name, "'").c_str(), result);
  }
  return std::nullopt;
}

void Links::destroy(bool in_use) {
  if (in_use) {
    for (const auto& link : all()) link->destroy();
    return;
  }
  // If another group is stuck connecting, HCCL allows this beside it.
  const std::unique_lock turn(device_.hccl_mutex(), std::chrono::seconds(2));
  const std::lock_guard lock(mutex_);
  links_.clear();
}

}  // namespace npu::cann
