#include "driver/cann/hccl/hccl_comm_cache.h"

#include "driver/cann/hccl/determinism.h"
#include "util/os.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Operation;

constexpr size_t kScratchBytes = 512;
constexpr auto kPollSlice = std::chrono::milliseconds(50);
constexpr int kSecondVoteShift = 16;
constexpr uint32_t kVectorCores = 3;

// The communicator that was made from the rank table, by device.
std::shared_ptr<HcclComm> world_comm(int device, const std::shared_ptr<HcclComm>& made = nullptr) {
  static std::mutex mutex;
  static auto& worlds = *new std::map<int, std::weak_ptr<HcclComm>>;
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

HcclCommCache::HcclCommCache(Device& device, driver::GroupSpec spec,
                             std::shared_ptr<driver::KeyValueStore> store,
                             std::optional<std::string> rank_table)
    : device_(device),
      spec_(std::move(spec)),
      store_(std::move(store)),
      rank_table_(std::move(rank_table)),
      config_(make_config(spec_.config, spec_.timeout)),
      pair_config_(make_pair_config(spec_.config)),
      has_handshakes_(Handshake::is_possible(device)),
      is_always_deterministic_(is_always_deterministic()),
      why_determinism_is_fixed_(why_determinism_is_fixed()),
      buffer_stream_(stream_of_buffer(device, config_.buffer_name)),
      scratch_(device.allocate(kScratchBytes)),
      barriers_(store_, spec_.name, spec_.rank),
      all_to_all_(device, spec_) {
  if (scratch_ == nullptr)
    throw framework_error(Code::kMemory, "NPU out of memory. None is left for a process group.");
}

HcclCommCache::~HcclCommCache() {
  destroy();
  if (device_.is_inherited()) return;
  device_.bind();
  aclrtFree.unchecked(scratch_);
}

HcclCommCache::Ends HcclCommCache::ends_of(const Operation& operation) const {
  if (operation.kind == Kind::kSend) return {spec_.rank, operation.peer};
  return operation.kind == Kind::kRecv ? Ends{operation.peer, spec_.rank} : kAll;
}

void HcclCommCache::check(const Operation& operation) {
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

void HcclCommCache::follow_determinism() {
  if (why_determinism_is_fixed_ && handle() != nullptr) return;
  is_deterministic_ = is_always_deterministic_ || wanted_determinism() != Determinism::kOff;
}

bool HcclCommCache::is_connected(const Operation& operation) {
  const std::lock_guard lock(mutex_);
  if (!is_p2p(operation.kind)) return routes_.contains({route_of(operation), is_deterministic_});
  return operation.peer == spec_.rank || peers_.contains(operation.peer);
}

void HcclCommCache::connect_peers(const std::set<int>& peers) {
  barriers_.pair_up({peers.begin(), peers.end()}, [&](int peer) {
    // Both directions now, since the peer may be starting with the other one.
    const auto [low, high] = std::minmax(spec_.rank, peer);
    for (const Ends& ends : {Ends{low, high}, Ends{high, low}}) {
      make_comm(ends);
      try_make_comm(ends);
    }
    const std::lock_guard lock(mutex_);
    peers_.insert(peer);
  });
}

void HcclCommCache::connect_collective(const Operation& operation, HcclLock& hccl_lock) {
  if (is_connected(operation)) return;
  hccl_lock.unlock();
  if (handle() == nullptr) make_comm(kAll);
  connect_route(operation);
  hccl_lock = lock_hccl_together(concat("route/", routes_.size()), std::ssize(spec_.global_ranks));
}

void HcclCommCache::vote_on_all_to_all(const Operation& operation, HcclLock& hccl_lock) {
  if (all_to_all_.is_even(operation.dtype).has_value()) return;
  hccl_lock.unlock();
  const int size = std::ssize(spec_.global_ranks);
  const int64_t votes = barriers_.last_barrier(concat("splits/", all_to_all_.vote_count()), size,
                                               operation.is_declared_even);
  all_to_all_.note_vote(operation.dtype, votes == size);
  hccl_lock = lock_hccl();
}

void HcclCommCache::connect_route(const Operation& operation) {
  const int size = std::ssize(spec_.global_ranks);
  // Not by the route itself, so that ranks that disagree reach HCCL, which refuses them at once.
  const int64_t votes =
      barriers_.barrier(concat(name_of(operation.kind), "/", routes_.size()), size,
                        is_deterministic_ + (int64_t{would_give_up_early_} << kSecondVoteShift));
  gives_up_early_ = votes >> kSecondVoteShift != 0;
  if (const int count = votes & ((1 << kSecondVoteShift) - 1); count != 0 && count != size) {
    throw dist_error(Code::kUnavailable, "torch.use_deterministic_algorithms(True) is set on ",
                     count, " of the ", size, " ranks of group '", spec_.name,
                     "'. HCCL needs the same mode on all of them.");
  }
  const std::lock_guard lock(mutex_);
  routes_.insert({route_of(operation), is_deterministic_});
}

HcclLock HcclCommCache::lock_hccl() {
  HcclLock hccl_lock(device_.hccl_mutex(), std::defer_lock);
  barriers_.poll([&] { return hccl_lock.try_lock(); });
  return hccl_lock;
}

HcclLock HcclCommCache::lock_hccl_together(const std::string& key, int size) {
  return barriers_.lock_together(device_.hccl_mutex(), key, size);
}

void HcclCommCache::drain(Stream& stream) const {
  while (!stream.synchronize(kPollSlice)) barriers_.check_not_cancelled();
}

void HcclCommCache::make_comm(Ends ends) {
  const bool is_pair = ends != kAll;
  const std::vector<int>& everyone = spec_.global_ranks;
  const std::vector<int> members =
      is_pair ? std::vector{everyone[ends.first], everyone[ends.second]} : everyone;
  const int size = std::ssize(members), rank = is_pair ? spec_.rank == ends.second : spec_.rank;
  const std::string key = concat("link/", ends.first, "/", ends.second);
  HcclConfig config = is_pair ? pair_config_ : config_;
  if (!is_pair && !why_determinism_is_fixed_) {
    const HcclLock hccl_lock = lock_hccl();
    switch_determinism(device_, is_deterministic_);
  } else if (!is_pair && is_deterministic_ && !is_always_deterministic_) {
    config.deterministic = 1;
  }

  const std::string node = concat(key, "/", node_identity());
  const std::string place = concat(node, "/", device_.physical_id());
  if (!is_pair) store_->add(node, 1);
  store_->add(place, 1);
  const std::shared_ptr<HcclComm> world = world_comm(device_.index());
  const bool splits =
      barriers_.barrier(key, size, world != nullptr) == size && (is_pair || !spec_.is_world);
  if (store_->add(place, 0) > 1) {
    throw dist_error(Code::kUnavailable, "Rank ", everyone[spec_.rank], " shares device ",
                     device_.physical_id(), " with another rank of group '", spec_.name,
                     "'. Call torch.npu.set_device(local_rank) on each rank.");
  }
  if (!is_pair && has_no_deadline(config)) would_give_up_early_ = store_->add(node, 0) < size;

  std::shared_ptr<HcclComm> comm;
  if (rank_table_ && !is_pair) {
    const auto hccl_lock = lock_hccl_together(key, size);
    world_comm(device_.index(),
               comm = std::make_shared<HcclComm>(device_, *rank_table_, rank, config));
  } else if (splits) {
    const uint64_t id = std::hash<std::string>()(store_->name() + key) >> 1;
    const auto hccl_lock = lock_hccl_together(key, size);
    comm = std::make_shared<HcclComm>(world, members, rank, id, config);
  } else {
    RootInfo root{};
    if (rank == 0) {
      const auto hccl_lock = lock_hccl();
      device_.bind();
      HcclGetRootInfo(&root);
    }
    barriers_.broadcast(key + "/root", size, {root.bytes, rank == 0 ? sizeof(root.bytes) : 0})
        .copy(root.bytes, sizeof(root.bytes));
    const auto hccl_lock = lock_hccl_together(key, size);
    comm = std::make_shared<HcclComm>(device_, root, rank, size, config);
    if (rank == 0) store_->remove(key + "/root");
  }
  // All members have read these by now.
  if (!is_pair) store_->remove(node);
  store_->remove(place);
  const std::lock_guard lock(mutex_);
  comms_[ends] = std::move(comm);
  if (is_pair && has_handshakes_)
    handshakes_.try_emplace(ends, device_, spec_.name, members[0], members[1]);
}

// HCCL connects a pair at its first transfer, and blocks meanwhile.
void HcclCommCache::try_make_comm(Ends ends) {
  const bool sends = ends.first == spec_.rank;
  Operation transfer{.kind = sends ? Kind::kSend : Kind::kRecv,
                     .peer = sends ? ends.second : ends.first};
  (sends ? transfer.inputs
         : transfer.outputs) = {{static_cast<char*>(scratch_) + kScratchBytes / 2, 1}};
  Stream stream(device_);
  {
    const auto hccl_lock = lock_hccl_together(concat("transfer/", ends.first, "/", ends.second), 2);
    const Endpoint endpoint = endpoint_for(transfer);
    if (Handshake* handshake = handshake_for(transfer))
      handshake->enqueue(transfer, endpoint, stream);
    enqueue(transfer, endpoint, stream);
  }
  drain(stream);
}

Endpoint HcclCommCache::endpoint_for(const Operation& operation) {
  if (!is_p2p(operation.kind) && !why_determinism_is_fixed_)
    switch_determinism(device_, is_deterministic_);
  const std::lock_guard lock(mutex_);
  barriers_.check_not_cancelled();
  const Handle comm = comms_.at(ends_of(operation))->handle();
  if (is_p2p(operation.kind)) return {comm, operation.kind == Kind::kRecv, 2, scratch_};
  return {comm, spec_.rank, static_cast<int>(spec_.global_ranks.size()), scratch_};
}

Handshake* HcclCommCache::handshake_for(const Operation& transfer) {
  const std::lock_guard lock(mutex_);
  return has_handshakes_ ? &handshakes_.at(ends_of(transfer)) : nullptr;
}

Handle HcclCommCache::handle() {
  const std::lock_guard lock(mutex_);
  const auto found = comms_.find(kAll);
  return found == comms_.end() ? nullptr : found->second->handle();
}

std::vector<std::shared_ptr<HcclComm>> HcclCommCache::all() {
  std::vector<std::shared_ptr<HcclComm>> comms;
  const std::lock_guard lock(mutex_);
  for (const auto& [ends, comm] : comms_) comms.push_back(comm);
  return comms;
}

std::optional<Error> HcclCommCache::error() {
  const std::unique_lock hccl_lock(device_.hccl_mutex(), std::try_to_lock);
  if (!hccl_lock || barriers_.is_cancelled() || !HcclGetCommAsyncError.exists())
    return std::nullopt;
  device_.bind();
  for (const auto& comm : all()) {
    int32_t result = 0;
    if (HcclGetCommAsyncError.unchecked(comm->handle(), &result) != 0 || result == 0) continue;
    return vendor_error(Library::kCollectives,
                        concat("An operation of group '", spec_.name, "'").c_str(), result);
  }
  return std::nullopt;
}

std::optional<Error> HcclCommCache::mismatch() {
  std::vector<Handshake*> handshakes;
  std::unique_lock lock(mutex_);
  for (auto& [ends, handshake] : handshakes_) handshakes.push_back(&handshake);
  lock.unlock();
  for (Handshake* handshake : handshakes) {
    if (auto error = handshake->mismatch()) return error;
  }
  return std::nullopt;
}

void HcclCommCache::try_destroy() {
  for (const auto& comm : all()) comm->try_destroy();
}

void HcclCommCache::destroy() {
  // If another group is stuck connecting, HCCL allows this beside it.
  const std::unique_lock hccl_lock(device_.hccl_mutex(), std::chrono::seconds(2));
  const std::lock_guard lock(mutex_);
  comms_.clear();
}

}  // namespace npu::cann
