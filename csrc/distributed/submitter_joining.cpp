// How a group's members meet, and how the group enters its job's watchdog.
#include <c10/util/ScopeExit.h>

#include "core/errors.h"
#include "distributed/bulletin.h"
#include "distributed/gloo_network.h"
#include "distributed/monitor.h"
#include "distributed/submitter.h"

namespace npu::hccl {

std::shared_ptr<Submitter> Submitter::create(const c10::intrusive_ptr<c10d::Store>& store,
                                             GroupIdentity identity, const Options& options) {
  // A forked child has neither the threads nor the memory that the destructor would touch.
  std::shared_ptr<Submitter> group(new Submitter(std::move(identity), options),
                                   [](Submitter* self) {
                                     if (!in_bad_fork()) delete self;
                                   });
  with_torch_errors([&] { group->join(store, options); });
  monitor(group);
  return group;
}

Submitter::Submitter(GroupIdentity group, const Options& options)
    : group_(std::make_shared<GroupIdentity>(std::move(group))),
      config_(options.hccl_config),
      priority_(options.is_high_priority_stream ? Priority::kHigh : Priority::kNormal),
      timeout_(bounded(options.operation_timeout())) {}

Submitter::~Submitter() {
  if (!enrolment_.watchdog) return;
  enrolment_.watchdog->unwatch(*this);
  retire_stray_faults();
  if (enrolment_.is_founder) enrolment_.watchdog->close();
}

void Submitter::join(const c10::intrusive_ptr<c10d::Store>& store, const Options& options) {
  driver::Driver& driver = claim_driver();
  const auto& [name, global_ranks, rank, number] = *group_;
  const auto timeout = bounded(options.timeout);
  const auto meeting = std::make_shared<Rendezvous>(store, name, rank, global_ranks, timeout);
  const auto forget = c10::make_scope_exit([&] { meeting->set_observer(nullptr); });
  enrolment_ =
      watchdog::enrol(*group_, options.global_ranks_in_group.empty(), *meeting, store, timeout);
  if (const auto& job = enrolment_.watchdog) {
    watchdog::Call call;
    call.op = "new_group";
    call.site = watchdog::call_site().text();
    joining_.emplace().calls = {call};
    joining_->awaited = true;
    job->watch(*this, *group_);
    meeting->set_observer([this](const Rendezvous::Progress& progress) {
      if (const auto verdict = enrolment_.watchdog->verdict())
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
      .all_gather = [meeting](const std::string& mine) { return meeting->all_gather(mine); },
      .connect_network =
          [meeting, rank = rank, size, timeout](bool is_one_host) {
            return connect_gloo(meeting->fresh_store(), rank, size, timeout, is_one_host);
          },
      .open_bulletin =
          [meeting] {
            meeting->all_gather("");
            return std::make_shared<StoreBulletin>(meeting->fresh_store(), meeting->token());
          },
  });
  if (enrolment_.watchdog && !communicator->compares_operations()) flights_.keep_signature();
  const std::lock_guard closing(closing_mutex_);
  communicator_ = std::move(communicator);
  joining_.reset();
}

watchdog::Membership Submitter::describe() {
  watchdog::Membership view = flights_.describe();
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
