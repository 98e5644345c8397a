// How a group's members meet, and how the group enters its job's watchdog.
#include <c10/util/ScopeExit.h>

#include "core/runtime/errors.h"
#include "distributed/backend/deadline_thread.h"
#include "distributed/backend/submitter.h"
#include "distributed/bootstrap/gloo_network.h"
#include "distributed/bootstrap/group_store.h"

namespace npu::hccl {

std::shared_ptr<Submitter> Submitter::create(const c10::intrusive_ptr<c10d::Store>& store,
                                             GroupIdentity identity, const Options& options) {
  // A forked child has neither the threads nor the memory that the destructor would touch.
  std::shared_ptr<Submitter> group(new Submitter(std::move(identity), options),
                                   [](Submitter* self) {
                                     if (!in_bad_fork()) delete self;
                                   });
  with_torch_errors([&] { group->join(store, options); });
  enforce_deadlines(group);
  return group;
}

Submitter::Submitter(GroupIdentity group, const Options& options)
    : group_(std::make_shared<GroupIdentity>(std::move(group))),
      config_(options.hccl_config),
      priority_(options.is_high_priority_stream ? Priority::kHigh : Priority::kNormal),
      timeout_(bounded(options.operation_timeout())) {}

Submitter::~Submitter() {
  if (!registration_.watchdog) return;
  registration_.watchdog->unwatch(*this);
  retire_stray_faults();
  if (registration_.owns_watchdog) registration_.watchdog->close();
}

void Submitter::join(const c10::intrusive_ptr<c10d::Store>& store, const Options& options) {
  driver::Driver& driver = claim_driver();
  const auto& [name, global_ranks, rank, number] = *group_;
  const auto timeout = bounded(options.timeout);
  const auto rendezvous = std::make_shared<Rendezvous>(store, name, rank, global_ranks, timeout);
  const auto spares = SpareConnections::of(store);
  const auto forget = c10::make_scope_exit([&] { rendezvous->set_observer(nullptr); });
  registration_ = watchdog::register_group(*group_, options.global_ranks_in_group.empty(),
                                           *rendezvous, store, timeout);
  if (const auto& job = registration_.watchdog) {
    watchdog::Call call;
    call.op = "new_group";
    call.site = watchdog::call_site().text();
    joining_.emplace().calls = {call};
    joining_->awaited = true;
    job->watch(*this, *group_);
    rendezvous->set_observer([this](const Rendezvous::Progress& progress) {
      if (const auto verdict = registration_.watchdog->verdict())
        raise(dist_error(Code::kHccl, *verdict));
      const std::lock_guard closing(closing_mutex_);
      joining_->waited = progress.waited;
      if (progress.has_expired)
        final_failure_ = dist_error(Code::kTimeout, "Creating the group timed out.");
    });
  }
  const int size = static_cast<int>(global_ranks.size());
  std::shared_ptr<driver::Communicator> communicator = driver.create_communicator({
      .name = name,
      .rank = rank,
      .global_ranks = global_ranks,
      .is_world = options.global_ranks_in_group.empty(),
      .config = config_,
      .timeout = timeout,
      .all_gather = [rendezvous](const std::string& mine) { return rendezvous->all_gather(mine); },
      .connect_network =
          [rendezvous, rank = rank, size, timeout](bool is_one_host) {
            return connect_gloo(rendezvous->fresh_store(), rank, size, timeout, is_one_host);
          },
      .open_store =
          [rendezvous, rank = rank, size] {
            rendezvous->meet();
            return std::make_shared<GroupStore>(rendezvous->fresh_store(), rendezvous->token(),
                                                rank, size);
          },
  });
  if (registration_.watchdog && !communicator->compares_operations()) inflight_.keep_signature();
  // The next group finds the spare connections open, as long as this one has its communicator.
  const auto both =
      std::make_shared<std::pair<decltype(communicator), decltype(spares)>>(communicator, spares);
  const std::lock_guard closing(closing_mutex_);
  communicator_ = {both, communicator.get()};
  joining_.reset();
}

watchdog::Membership Submitter::describe() {
  watchdog::Membership view = inflight_.describe();
  // The other errors are about the set-up, and speak for themselves.
  const auto error = failure();
  if (error && error->code() == Code::kTimeout) view.failure = "timeout";
  if (error && error->code() == Code::kHccl) view.failure = "error";
  const std::lock_guard closing(closing_mutex_);
  if (joining_) {
    view.state = "joining";
    view.queues = {*joining_};
  }
  return view;
}

}  // namespace npu::hccl
