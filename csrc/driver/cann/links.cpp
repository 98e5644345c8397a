#include "driver/cann/links.h"

#include <thread>

#include "driver/cann/determinism.h"
#include "driver/os.h"
#include "driver/settings.h"

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Operation;

constexpr size_t kScratchBytes = 512;
constexpr auto kPollSlice = std::chrono::milliseconds(50);
constexpr int kRemarkShift = 32;
constexpr int kSecondRemarkShift = 16;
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

std::shared_ptr<Stream> stream_of_buffer(Device& device, const std::string& name) {
  static std::mutex mutex;
  static auto& streams = *new std::map<std::pair<int, std::string>, std::weak_ptr<Stream>>;
  if (name.empty()) return nullptr;
  const std::lock_guard lock(mutex);
  std::weak_ptr<Stream>& entry = streams[{device.index(), name}];
  std::shared_ptr<Stream> stream = entry.lock();
  if (!stream) entry = stream = std::make_shared<Stream>(device);
  return stream;
}

HcclConfig make_pair_config(const driver::Config& given) {
  // A transfer that nobody waits for has no deadline.
  HcclConfig config = make_config(given, driver::Timeout::max());
  const int64_t megabytes = settings::integer("P2P_HCCL_BUFFSIZE", 0, INT32_MAX).value_or(0);
  config.buffer_megabytes = megabytes > 0 ? megabytes : 20;
  config.name[0] = config.buffer_name[0] = '\0';
  // Communicators that run side by side cannot plan on the vector cores.
  if (config.expansion_mode == kVectorCores) config.expansion_mode = 0;
  return config;
}

bool depends_on_order(const Operation& operation, size_t group_size) {
  using enum driver::Reduction;
  const driver::Reduction reduction = operation.reduction;
  return group_size > 2 && operation.dtype.arithmetic >= driver::Arithmetic::kFloat16 &&
         reduction != kNone && reduction != kMin && reduction != kMax;
}

}  // namespace

Links::Links(Device& device, driver::GroupSpec spec, std::shared_ptr<driver::Bulletin> bulletin,
             std::optional<std::string> rank_table)
    : device_(device),
      spec_(std::move(spec)),
      bulletin_(std::move(bulletin)),
      rank_table_(std::move(rank_table)),
      config_(make_config(spec_.config, spec_.timeout)),
      pair_config_(make_pair_config(spec_.config)),
      has_handshakes_(Handshake::is_possible(device)),
      is_always_deterministic_(is_always_deterministic()),
      why_determinism_is_fixed_(why_determinism_is_fixed()),
      buffer_stream_(stream_of_buffer(device, config_.buffer_name)),
      scratch_(device.allocate(kScratchBytes)) {
  if (scratch_ == nullptr)
    throw framework_error(Code::kMemory, "NPU out of memory. None is left for a process group.");
}

Links::~Links() {
  destroy();
  if (device_.is_inherited()) return;
  device_.bind();
  aclrtFree.unchecked(scratch_);
}

Links::Ends Links::ends_of(const Operation& operation) const {
  if (operation.kind == Kind::kSend) return {spec_.rank, operation.peer};
  return operation.kind == Kind::kRecv ? Ends{operation.peer, spec_.rank} : kAll;
}

void Links::check(const Operation& operation) {
  if (operation.tag != 0 && operation.peer != spec_.rank && !has_handshakes_) {
    throw dist_error(
        Code::kNotSupported, "hccl ", name_of(operation.kind), ": got tag ", operation.tag,
        ", but this card or CANN cannot compare tags, for it lacks ",
        "aclrtValueWait. Leave the tag out: transfers match in the order they are made.");
  }
  const Determinism wanted = wanted_determinism();
  if (wanted == Determinism::kOff || !why_determinism_is_fixed_ || is_deterministic_ ||
      handle() == nullptr || !depends_on_order(operation, spec_.global_ranks.size())) {
    return;
  }
  const Error error = dist_error(
      Code::kNotSupported, "torch.use_deterministic_algorithms(True) came after the first ",
      "collective of group '", spec_.name, "', which cannot change its mode because ",
      why_determinism_is_fixed_, ". Call it earlier, or set HCCL_DETERMINISTIC=true.");
  if (wanted == Determinism::kRequired) throw error;
  if (!has_warned_.exchange(true)) std::fprintf(stderr, "torch_npu: %s\n", error.message().c_str());
}

void Links::follow_determinism() {
  if (why_determinism_is_fixed_ && handle() != nullptr) return;
  is_deterministic_ = is_always_deterministic_ || wanted_determinism() != Determinism::kOff;
}

bool Links::is_connected(const Operation& operation) {
  const std::lock_guard lock(mutex_);
  if (!is_transfer(operation.kind))
    return routes_.contains({route_of(operation), is_deterministic_});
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
    connect_route(operation);
  }
}

void Links::connect_route(const Operation& operation) {
  const int size = std::ssize(spec_.global_ranks);
  // Not by the route itself, so that ranks that disagree reach HCCL, which refuses them at once.
  const int64_t remarks =
      meet(concat(name_of(operation.kind), "/", routes_.size()), size,
           is_deterministic_ + (int64_t{would_give_up_early_} << kSecondRemarkShift));
  gives_up_early_ = remarks >> kSecondRemarkShift != 0;
  if (const int count = remarks & ((1 << kSecondRemarkShift) - 1); count != 0 && count != size) {
    throw dist_error(Code::kUnavailable, "torch.use_deterministic_algorithms(True) is set on ",
                     count, " of the ", size, " ranks of group '", spec_.name,
                     "'. HCCL needs the same mode on all of them.");
  }
  const std::lock_guard lock(mutex_);
  routes_.insert({route_of(operation), is_deterministic_});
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

Turn Links::take_turn() {
  Turn turn(device_.hccl_mutex(), std::defer_lock);
  poll([&] { return turn.try_lock(); });
  return turn;
}

void Links::drain(Stream& stream) const {
  while (!stream.synchronize(kPollSlice)) check_not_cancelled();
}

void Links::make_link(Ends ends) {
  const bool is_pair = ends != kAll;
  const std::vector<int>& everyone = spec_.global_ranks;
  const std::vector<int> members =
      is_pair ? std::vector{everyone[ends.first], everyone[ends.second]} : everyone;
  const int size = std::ssize(members), rank = is_pair ? spec_.rank == ends.second : spec_.rank;
  const std::string key = concat("link/", ends.first, "/", ends.second);
  HcclConfig config = is_pair ? pair_config_ : config_;
  if (!is_pair && !why_determinism_is_fixed_) {
    const Turn turn = take_turn();
    switch_determinism(device_, is_deterministic_);
  } else if (!is_pair && is_deterministic_ && !is_always_deterministic_) {
    config.deterministic = 1;
  }

  const std::string node = concat(key, "/", node_identity());
  const std::string place = concat(node, "/", device_.physical_id());
  if (!is_pair) bulletin_->add(node, 1);
  bulletin_->add(place, 1);
  const std::shared_ptr<Link> world = world_link(device_.index());
  const bool splits = meet(key, size, world != nullptr) == size && (is_pair || !spec_.is_world);
  if (bulletin_->add(place, 0) > 1) {
    throw dist_error(Code::kUnavailable, "Rank ", everyone[spec_.rank], " shares device ",
                     device_.physical_id(), " with another rank of group '", spec_.name,
                     "'. Call torch.npu.set_device(local_rank) on each rank.");
  }
  if (!is_pair && has_no_deadline(config)) would_give_up_early_ = bulletin_->add(node, 0) < size;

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
  if (is_pair && has_handshakes_)
    handshakes_.try_emplace(ends, device_, spec_.name, members[0], members[1]);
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
    const Endpoint endpoint = endpoint_for(transfer);
    if (Handshake* handshake = handshake_for(transfer))
      handshake->enqueue(transfer, endpoint, stream);
    enqueue(transfer, endpoint, stream);
  }
  drain(stream);
}

Endpoint Links::endpoint_for(const Operation& operation) {
  if (!is_transfer(operation.kind) && !why_determinism_is_fixed_)
    switch_determinism(device_, is_deterministic_);
  const std::lock_guard lock(mutex_);
  check_not_cancelled();
  const Handle link = links_.at(ends_of(operation))->handle();
  if (is_transfer(operation.kind)) return {link, operation.kind == Kind::kRecv, 2, scratch_};
  return {link, spec_.rank, static_cast<int>(spec_.global_ranks.size()), scratch_};
}

Handshake* Links::handshake_for(const Operation& transfer) {
  const std::lock_guard lock(mutex_);
  return has_handshakes_ ? &handshakes_.at(ends_of(transfer)) : nullptr;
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

std::optional<Error> Links::mismatch() {
  std::vector<Handshake*> handshakes;
  std::unique_lock lock(mutex_);
  for (auto& [ends, handshake] : handshakes_) handshakes.push_back(&handshake);
  lock.unlock();
  for (Handshake* handshake : handshakes) {
    if (auto error = handshake->mismatch()) return error;
  }
  return std::nullopt;
}

void Links::try_destroy() {
  for (const auto& link : all()) link->try_destroy();
}

void Links::destroy() {
  // If another group is stuck connecting, HCCL allows this beside it.
  const std::unique_lock turn(device_.hccl_mutex(), std::chrono::seconds(2));
  const std::lock_guard lock(mutex_);
  links_.clear();
}

}  // namespace npu::cann
