#include "driver/host/collectives/group.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "util/cgroup.h"

namespace npu::host {
namespace {

constexpr size_t kBytesPerNanosecond = 10;  // What a core can be expected to move.

}  // namespace

std::shared_ptr<Group> Group::join(const driver::GroupSpec& spec) {
  const PeerListener listener;
  const std::string machine = loopback_identity();
  std::vector<std::string> addresses, identities, cores_here;
  for (const std::string& card :
       spec.all_gather(concat(listener.address(), " ", own_cores(), " ", node_identity()))) {
    std::istringstream fields(card);
    std::string cores;
    fields >> addresses.emplace_back() >> cores >> std::ws;
    std::getline(fields, identities.emplace_back(), '\0');
    if (identities.back().starts_with(machine)) cores_here.push_back(cores);
  }
  // Now, since the default group has all the ranks but may never run an operation.
  set_wait_policy(choose_wait_policy(cores_here, cpu_quota()));
  Topology topology(identities, spec.rank);
  for (const std::vector<int>& members : topology.members) {
    if (members.size() > kMostDevices) {
      throw dist_error(Code::kValue, "One node holds ", members.size(),
                       " ranks of this group; the ", "host driver allows ", kMostDevices,
                       ". Split them with TORCH_NPU_NODE_ID.");
    }
  }
  auto group = std::make_shared<Group>(spec, std::move(topology));
  group->outnumbers_cores_ =
      std::ssize(group->topology_.locals()) > std::ranges::count(own_cores(), '1');
  // Every member is past the exchange above, so a peer that takes long now has died.
  const auto timeout = std::min<driver::Timeout>(spec.timeout, std::chrono::seconds(30));
  group->connect_node(listener, addresses, Clock::now() + timeout);
  if (group->topology_.node_count() > 1)
    group->network_ = spec.connect_network(/*is_one_host=*/cores_here.size() == identities.size());
  return group;
}

Group::Group(const driver::GroupSpec& spec, Topology topology)
    : name_(spec.name),
      global_ranks_(spec.global_ranks),
      topology_(std::move(topology)),
      control_(topology_.locals().size(), topology_.size()),
      local_peers_(topology_.locals().size()),
      p2p_states_(2 * topology_.size()) {}

void Group::connect_node(const PeerListener& listener, const std::vector<std::string>& addresses,
                         Deadline deadline) {
  const std::vector<int>& locals = topology_.locals();
  const auto broken = [&] {
    return dist_error(Code::kUnavailable, "Group '", name_,
                      "' could not be set up, because one of ", name_ranks(locals),
                      " stopped answering. See that rank's output.");
  };
  for (int slot = 0; slot < topology_.slot; ++slot) {
    local_peers_[slot].socket = PeerSocket::connect(addresses[locals[slot]]);
    local_peers_[slot].socket.send(topology_.slot);
  }
  Fd file;
  if (topology_.slot == 0) file = create_memory_file("torch_npu-group", control_.bytes());
  for (int left = std::ssize(locals) - topology_.slot - 1; left > 0; --left) {
    auto socket = listener.accept(deadline);
    const auto hello = socket ? socket->receive(deadline) : std::nullopt;
    if (!hello || hello->number <= topology_.slot || hello->number >= std::ssize(locals)) {
      throw broken();
    }
    if (file) socket->send(0, file);
    local_peers_[hello->number].socket = std::move(*socket);
  }
  if (!file) {
    auto note = local_peers_[0].socket.receive(deadline);
    if (!note) throw broken();
    file = std::move(note->file);
  }
  control_.attach(Mapping::of(file, Mapping::kReadWrite));
}

std::string Group::name_ranks(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = global_ranks_[rank];
  return npu::name_ranks(ranks);
}

void Group::bind(Device& device) {
  {
    std::lock_guard lock(mutex_);
    device_ = &device;
  }
  control_.slot(topology_.slot).device.store(device.physical_id() + 1);
}

void Group::share_memory_with(int rank) {
  LocalPeer& local_peer = local_peers_[topology_.slot_of[rank]];
  if (rank == topology_.rank) return;
  std::call_once(local_peer.shared, [&] { local_peer.socket.send(0, device_->arena().file()); });
}

const std::byte* Group::memory_of(int rank, uint64_t offset, uint64_t bytes) {
  LocalPeer& local_peer = local_peers_[topology_.slot_of[rank]];
  std::call_once(local_peer.mapped, [&] {
    // A rank sends its file before it first posts anything for this one.
    const auto note =
        rank == topology_.rank ? std::nullopt : local_peer.socket.receive(Clock::now());
    if (note) local_peer.arena = Mapping::of(note->file, Mapping::kReadOnly);
    if (rank == topology_.rank) local_peer.arena = device_->arena().mapping();
  });
  const auto& arena = local_peer.arena;
  if (!arena || offset > arena->size() || bytes > arena->size() - offset) {
    throw dist_error(Code::kInternal, "The buffer of ", name_ranks({rank}), " cannot be read.");
  }
  return arena->data() + offset;
}

void Group::check_devices_differ(int rank, int other) const {
  const int device = control_.slot(topology_.slot_of[rank]).device.load();
  if (rank == other || device != control_.slot(topology_.slot_of[other]).device.load()) return;
  throw dist_error(Code::kUnavailable, "Two ranks use the same device: ",
                   name_ranks({std::min(rank, other), std::max(rank, other)}),
                   " are both on device ", device - 1, " of one node. Give each rank its own with ",
                   "torch.npu.set_device(int(os.environ['LOCAL_RANK'])). If they stand for ",
                   "different nodes, give them different values of TORCH_NPU_NODE_ID.");
}

bool Group::is_gone(int local_rank) const {
  return local_rank != topology_.rank &&
         local_peers_[topology_.slot_of[local_rank]].socket.peer_gone();
}

void Group::arrive() {
  check();
  RankSlot& slot = control_.slot(topology_.slot);
  slot.core.store(sched_getcpu(), std::memory_order_relaxed);
  slot.barriers.fetch_add(1);
}

void Group::balance_cores() {
  ControlHeader& header = control_.header();
  const Deadline now = Clock::now();
  if (!header.yields.allows_yield(now) || !header.cores.take_turn(now)) return;
  std::vector<int> cores(local_peers_.size());
  for (size_t slot = 0; slot < cores.size(); ++slot) cores[slot] = control_.slot(slot).core.load();
  header.cores.balance(cores, now);
  control_.slot(topology_.slot).core.store(sched_getcpu());
}

bool Group::await_barrier(Deadline pause, size_t bytes) {
  const uint64_t barrier = control_.slot(topology_.slot).barriers.load(std::memory_order_relaxed);
  int next = 0;
  const auto all_arrived = [&] {
    while (next < std::ssize(local_peers_) && control_.slot(next).barriers.load() >= barrier)
      ++next;
    return next == std::ssize(local_peers_);
  };
  // Only the last to arrive rings, so the others sleep through to the end.
  if (!all_arrived()) {
    const std::chrono::nanoseconds work(bytes / kBytesPerNanosecond);
    return await(control_.header().barriers, all_arrived, pause, work);
  }
  control_.header().barriers.notify_all();
  if (outnumbers_cores_) balance_cores();  // The last is on the fullest core.
  return true;
}

std::optional<Error> Group::failure() {
  if (!has_ended()) return std::nullopt;
  {
    std::lock_guard lock(mutex_);
    if (failure_) return failure_;
  }
  const ControlHeader& header = control_.header();
  // The peer is writing its message, unless it was killed just then.
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  while (header.state.load() == ControlHeader::kFailing && Clock::now() < deadline) {
    std::this_thread::yield();
  }
  switch (header.state.load()) {
    case ControlHeader::kHealthy:
      return std::nullopt;
    case ControlHeader::kFailing:
      return dist_error(Code::kHccl, "Group '", name_, "' has failed.");
    default:
      return dist_error(
          header.failure_code,
          std::string_view(header.failure_text,
                           strnlen(header.failure_text, sizeof(header.failure_text))));
  }
}

void Group::throw_ending() {
  throw failure().value_or(dist_error(Code::kUnavailable, "Group '", name_, "' was left by ",
                                      name_ranks({topology_.rank}),
                                      " before all its operations had ended."));
}

void Group::fail(const Error& error) {
  {
    std::lock_guard lock(mutex_);
    if (!failure_) {
      failure_ = error;
      if (device_ != nullptr && !closed_) device_->fault().set(error, this);
      ended_here_ = true;
    }
  }
  ControlHeader& header = control_.header();
  uint32_t healthy = ControlHeader::kHealthy;
  if (header.state.compare_exchange_strong(healthy, ControlHeader::kFailing)) {
    header.failure_code = error.code();
    error.message().copy(header.failure_text, sizeof(header.failure_text) - 1);
    header.state.store(ControlHeader::kFailed);
  }
  wake_waiters();
}

void Group::close() {
  {
    std::lock_guard lock(mutex_);
    if (closed_.exchange(true)) return;
    ended_here_ = true;
    if (device_ != nullptr) device_->fault().retire(this);
  }
  wake_waiters();
  for (const LocalPeer& local_peer : local_peers_) local_peer.socket.hang_up();
}

void Group::wake_waiters() {
  control_.header().barriers.notify_all();
  for (int from = 0; from < std::ssize(local_peers_); ++from) {
    for (int to = 0; to < std::ssize(local_peers_); ++to)
      control_.channel(from, to).condition.notify_all();
  }
  if (network_) network_->close();
}

}  // namespace npu::host
