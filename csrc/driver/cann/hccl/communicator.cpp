// Threads: a launch that must connect first, or may block, gets a detached one, since HCCL may hold
// it for minutes; it shares only the communicators and the launch statuses. A failure gets one for
// the abort, which close() joins.
#include "driver/cann/hccl/communicator.h"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "driver/cann/hccl/enqueue.h"
#include "driver/cann/hccl/rank_table.h"
#include "util/thread.h"

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Launch;

// For a cancelled launch to return by itself, and then after its work has been aborted.
constexpr auto kCancelTimeout = std::chrono::milliseconds(200);
constexpr auto kStuckTimeout = std::chrono::seconds(2);
constexpr auto kMismatchPeriod = std::chrono::milliseconds(40);

class Communicator final : public driver::Communicator, private ErrorListener {
 public:
  explicit Communicator(const driver::GroupSpec& spec)
      : spec_(spec),
        rank_table_(spec.is_world ? read_rank_table(std::ssize(spec.global_ranks)) : std::nullopt) {
    HcclCommInitRootInfoConfig.address();
    store_ = spec.open_store();
  }
  ~Communicator() override { close(); }

  void bind(driver::Device& device) override {
    auto comms =
        std::make_shared<HcclCommCache>(static_cast<Device&>(device), spec_, store_, rank_table_);
    {
      const std::lock_guard lock(mutex_);
      device_ = &static_cast<Device&>(device);
      comms_ = std::move(comms);
    }
    device_->add_error_listener(*this);
  }

  bool compares_operations() const override { return false; }
  bool needs_packed_spans() const override { return true; }
  bool can_reduce(const driver::DType& dtype, driver::Reduction reduction) const override {
    return cann::can_reduce(device_ == nullptr ? "" : device_->name(), dtype.arithmetic, reduction);
  }

  void check(const driver::Operation& operation) const override {
    if (const auto open = comms()) open->check(operation);
  }

  std::vector<std::shared_ptr<driver::LaunchStatus>> launch(std::span<const Launch> unit) override {
    LaunchStatuses statuses;
    for (const Launch& each : unit)
      statuses.push_back(std::make_shared<LaunchStatus>(static_cast<Stream&>(*each.stream)));
    HcclLock hccl_lock(device_->hccl_mutex(), std::try_to_lock);
    std::unique_lock lock(mutex_);
    std::erase_if(open_, std::mem_fn(&LaunchStatus::has_ended));
    open_.insert(open_.end(), statuses.begin(), statuses.end());
    for (size_t i = 0; i < unit.size(); ++i) {
      if (!is_p2p(unit[i].operation.kind)) last_collective_ = statuses[i];
    }
    const std::shared_ptr<HcclCommCache> comms = comms_;
    if (comms) comms->follow_determinism();
    if (failure_ || is_closed_) {
      for (const auto& status : statuses) status->abandon();
    } else if (hccl_lock && std::ranges::all_of(unit, [&](const Launch& each) {
                 return needs_no_wait(*comms, each.operation);
               })) {
      lock.unlock();
      failing_on_error([&] { enqueue_unit(*comms, unit, statuses, spec_.rank, hccl_lock); });
    } else {
      for (const auto& status : statuses) status->start_now();
      const auto done = std::make_shared<std::promise<void>>();
      connecting_ = done->get_future();
      start_thread("hccl-connect", [comms = comms, copy = std::vector(unit.begin(), unit.end()),
                                    statuses, rank = spec_.rank, done]() mutable {
        std::exception_ptr error;
        try {
          connect_and_enqueue(*comms, copy, statuses, rank);
        } catch (...) {
          error = std::current_exception();
        }
        comms.reset();
        statuses.clear();
        error ? done->set_exception(error) : done->set_value();
      }).detach();
    }
    return {statuses.begin(), statuses.end()};
  }

  bool finish_launch(driver::Timeout timeout) override {
    std::unique_lock lock(mutex_);
    if (!connecting_.valid() || failure_ || is_closed_) return true;
    const std::shared_future<void> connecting = connecting_;
    lock.unlock();
    if (connecting.wait_for(timeout) != std::future_status::ready) return false;
    failing_on_error([&] { connecting.get(); });
    lock.lock();
    connecting_ = {};
    return true;
  }

  // HCCL does not say whom it waits for, but this is the moment to ask it for errors.
  driver::PendingPeers pending_peers(Kind, int) override {
    if (const auto open = comms()) {
      if (const auto error = open->error()) fail(*error);
    }
    return {};
  }

  std::optional<Error> failure() override {
    look_for_mismatch();
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void fail(const Error& error) override {
    const std::lock_guard lock(mutex_);
    if (failure_ || is_closed_) return;
    failure_ = error;
    if (device_ == nullptr) return;
    device_->fault().set(error, this);
    comms_->cancel();
    aborting_ = start_thread("hccl-abort", [this, error, connecting = connecting_, comms = comms_] {
      const bool is_held = is_stuck(connecting);
      try {
        if (!abandon().empty() || is_held || device_->is_stopped()) device_->abort(error);
      } catch (const Error& problem) {
        std::fprintf(stderr, "torch_npu: could not abort the card's work. %s\n", problem.what());
      }
      if (is_held) free_launch(*comms, connecting);
    });
  }

  void close() override {
    fail_if_on_buffer_stream();
    std::unique_lock lock(mutex_);
    if (std::exchange(is_closed_, true) || device_ == nullptr) return;
    const auto connecting = connecting_;
    const auto comms = std::move(comms_);
    lock.unlock();
    comms->cancel();
    device_->remove_error_listener(*this);
    if (aborting_.joinable()) aborting_.join();
    const bool is_held = is_stuck(connecting);
    const std::set<Stream*> streams = abandon();
    withdraw(streams);
    if (is_held) {
      free_launch(*comms, connecting);
      withdraw(streams);  // It may have got through meanwhile.
    }
    comms->destroy();
    device_->fault().retire(this);
  }

  uintptr_t handle() const override {
    const auto open = comms();
    return reinterpret_cast<uintptr_t>(open ? open->handle() : nullptr);
  }

  driver::TestResult test_links(driver::MemoryRange workspace) override {
    const LinkTest test{.workspace = workspace.data, .bytes = workspace.bytes};
    const auto open = comms();
    if (!open || open->handle() == nullptr || !is_installed(AmlP2PDetectOnline))
      return driver::TestResult::kNotRun;
    const auto hccl_lock = open->lock_hccl();
    device_->bind();
    return test_result(AmlP2PDetectOnline,
                       AmlP2PDetectOnline.unchecked(device_->index(), open->handle(), &test));
  }

 private:
  std::shared_ptr<HcclCommCache> comms() const {
    const std::lock_guard lock(mutex_);
    return comms_;
  }

  bool has_work() override {
    const std::lock_guard lock(mutex_);
    return failure_ || !std::ranges::all_of(open_, &LaunchStatus::has_ended);
  }

  void failing_on_error(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      ask_for_failed_work();
      fail(Error(Module::kDist, error.code() == Code::kUnavailable ? error.code() : Code::kHccl,
                 error.message()));
    } catch (const std::exception& error) {
      fail(dist_error(Code::kHccl, "Group '", spec_.name, "' could not connect: ", error.what()));
    }
  }

  // On a device that has stopped, HCCL only says that the runtime refused. The cause comes first.
  void ask_for_failed_work() try {
    std::unique_lock lock(mutex_);
    Stream* stream = open_.empty() ? nullptr : &open_.back()->stream();
    lock.unlock();
    if (stream != nullptr) (void)stream->synchronize({});
  } catch (const Error&) {
    // Then HCCL's own error is all there is.
  }

  // It reads the card's memory, so not at every call.
  void look_for_mismatch() {
    const driver::Timeout now = driver::steady_now();
    if (now < next_look_.load()) return;
    next_look_ = now + kMismatchPeriod;
    if (const auto open = comms()) {
      if (const auto error = open->mismatch()) fail(*error);
    }
  }

  // Work cannot be withdrawn from that stream without dropping that of other groups.
  void fail_if_on_buffer_stream() {
    std::unique_lock lock(mutex_);
    const auto last = comms_ && comms_->buffer_stream() ? last_collective_.lock() : nullptr;
    lock.unlock();
    if (!last || last->stage() >= driver::Stage::kDone) return;
    fail(dist_error(Code::kHccl, "Group '", spec_.name,
                    "' was aborted with a collective unfinished ",
                    "on the stream of its hccl_buffer_name."));
  }

  static bool is_stuck(const std::shared_future<void>& launch) {
    return launch.valid() && launch.wait_for(kCancelTimeout) != std::future_status::ready;
  }

  // After the abort, which frees a call that waits for its stream. Only the destruction of its
  // communicator frees one that is connecting.
  static void free_launch(HcclCommCache& comms, const std::shared_future<void>& launch) {
    const auto deadline = std::chrono::steady_clock::now() + kStuckTimeout;
    do {
      comms.try_destroy();
    } while (is_stuck(launch) && std::chrono::steady_clock::now() < deadline);
  }

  static void withdraw(const std::set<Stream*>& streams) try {
    for (Stream* stream : streams) stream->abort();
  } catch (const Error& problem) {
    std::fprintf(stderr, "torch_npu: could not withdraw an operation. %s\n", problem.what());
  }

  // Fails what is unfinished, and returns the streams that it is on.
  std::set<Stream*> abandon() {
    // A launch that is under way ends first.
    const std::unique_lock hccl_lock(device_->hccl_mutex(), kCancelTimeout);
    std::unique_lock lock(mutex_);
    const LaunchStatuses open = std::exchange(open_, {});
    lock.unlock();
    std::set<Stream*> streams;
    for (const auto& status : open) {
      if (status->stage() < driver::Stage::kDone && status->abandon())
        streams.insert(&status->stream());
    }
    return streams;
  }

  const driver::GroupSpec spec_;
  const std::optional<std::string> rank_table_;
  std::shared_ptr<driver::KeyValueStore> store_;
  std::atomic<driver::Timeout> next_look_{};

  mutable std::mutex mutex_;
  Device* device_ = nullptr;
  std::shared_ptr<HcclCommCache> comms_;
  LaunchStatuses open_;
  std::weak_ptr<LaunchStatus> last_collective_;
  std::shared_future<void> connecting_;
  std::optional<Error> failure_;
  bool is_closed_ = false;
  std::thread aborting_;  // close() joins it.
};

}  // namespace

std::unique_ptr<driver::Communicator> create_communicator(const driver::GroupSpec& spec) {
  return std::make_unique<Communicator>(spec);
}

}  // namespace npu::cann
