// Threads: a launch that must connect first, or may block, gets a detached one, since HCCL may hold
// it for minutes; it shares only the links and the receipts. A failure gets one for the abort,
// which close() joins.
#include "driver/cann/communicator.h"

#include <pthread.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "driver/cann/rank_table.h"
#include "driver/cann/unit.h"

namespace npu::cann {
namespace {

using driver::Kind;
using driver::Launch;

// For a cancelled launch to return by itself, and then after its work has been aborted.
constexpr auto kCancelPatience = std::chrono::milliseconds(200);
constexpr auto kStuckPatience = std::chrono::seconds(2);
constexpr auto kMismatchPeriod = std::chrono::milliseconds(40);

class Communicator final : public driver::Communicator, private Tenant {
 public:
  explicit Communicator(const driver::GroupSpec& spec)
      : spec_(spec),
        rank_table_(spec.is_world ? read_rank_table(std::ssize(spec.global_ranks)) : std::nullopt) {
    HcclCommInitRootInfoConfig.address();
    bulletin_ = spec.open_bulletin();
  }
  ~Communicator() override { close(); }

  void bind(driver::Device& device) override {
    auto links =
        std::make_shared<Links>(static_cast<Device&>(device), spec_, bulletin_, rank_table_);
    {
      const std::lock_guard lock(mutex_);
      device_ = &static_cast<Device&>(device);
      links_ = std::move(links);
    }
    device_->add_tenant(*this);
  }

  bool compares_operations() const override { return false; }
  bool needs_packed_spans() const override { return true; }
  bool can_reduce(const driver::DType& dtype, driver::Reduction reduction) const override {
    return cann::can_reduce(device_ == nullptr ? "" : device_->name(), dtype.arithmetic, reduction);
  }

  void check(const driver::Operation& operation) const override {
    if (const auto open = links()) open->check(operation);
  }

  std::vector<std::shared_ptr<driver::Receipt>> launch(std::span<const Launch> unit) override {
    Receipts receipts;
    for (const Launch& each : unit)
      receipts.push_back(std::make_shared<Receipt>(static_cast<Stream&>(*each.stream)));
    Turn turn(device_->hccl_mutex(), std::try_to_lock);
    std::unique_lock lock(mutex_);
    std::erase_if(open_, std::mem_fn(&Receipt::has_ended));
    open_.insert(open_.end(), receipts.begin(), receipts.end());
    for (size_t i = 0; i < unit.size(); ++i) {
      if (!is_transfer(unit[i].operation.kind)) last_collective_ = receipts[i];
    }
    const std::shared_ptr<Links> links = links_;
    if (links) links->follow_determinism();
    if (failure_ || is_closed_) {
      for (const auto& receipt : receipts) receipt->give_up();
    } else if (turn && std::ranges::all_of(unit, [&](const Launch& each) {
                 return !may_block(each.operation.kind) && links->is_connected(each.operation);
               })) {
      lock.unlock();
      failing_on_error([&] { enqueue_unit(*links, unit, receipts, spec_.rank, turn); });
    } else {
      for (const auto& receipt : receipts) receipt->start_now();
      std::promise<void> done;
      connecting_ = done.get_future();
      std::thread([links = links, copy = std::vector(unit.begin(), unit.end()), receipts,
                   rank = spec_.rank, done = std::move(done)]() mutable {
        pthread_setname_np(pthread_self(), "hccl-connect");
        std::exception_ptr error;
        try {
          connect_and_enqueue(*links, copy, receipts, rank);
        } catch (const std::exception&) {
          error = std::current_exception();
        }
        links.reset();
        receipts.clear();
        error ? done.set_exception(error) : done.set_value();
      }).detach();
    }
    return {receipts.begin(), receipts.end()};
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
  driver::Holdup holdup(Kind, int) override {
    if (const auto open = links()) {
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
    links_->cancel();
    aborting_ = std::jthread([this, error, connecting = connecting_, links = links_] {
      pthread_setname_np(pthread_self(), "hccl-abort");
      const bool is_held = is_stuck(connecting);
      try {
        if (!give_up().empty() || is_held || device_->is_stopped()) device_->abort(error);
      } catch (const Error& problem) {
        std::fprintf(stderr, "torch_npu: could not abort the card's work. %s\n", problem.what());
      }
      if (is_held) free_launch(*links, connecting);
    });
  }

  void close() override {
    fail_if_on_buffer_stream();
    std::unique_lock lock(mutex_);
    if (std::exchange(is_closed_, true) || device_ == nullptr) return;
    const auto connecting = connecting_;
    const auto links = std::move(links_);
    lock.unlock();
    links->cancel();
    device_->remove_tenant(*this);
    if (aborting_.joinable()) aborting_.join();
    const bool is_held = is_stuck(connecting);
    const std::set<Stream*> streams = give_up();
    withdraw(streams);
    if (is_held) {
      free_launch(*links, connecting);
      withdraw(streams);  // It may have got through meanwhile.
    }
    links->destroy();
    device_->fault().retire(this);
  }

  uintptr_t handle() const override {
    const auto open = links();
    return reinterpret_cast<uintptr_t>(open ? open->handle() : nullptr);
  }

  driver::TestResult test_links(driver::MemoryRange workspace) override {
    const LinkTest test{.workspace = workspace.data, .bytes = workspace.bytes};
    const auto open = links();
    if (!open || open->handle() == nullptr || !is_installed(AmlP2PDetectOnline))
      return driver::TestResult::kNotRun;
    const auto turn = open->take_turn();
    device_->bind();
    return test_result(AmlP2PDetectOnline,
                       AmlP2PDetectOnline.unchecked(device_->index(), open->handle(), &test));
  }

 private:
  std::shared_ptr<Links> links() const {
    const std::lock_guard lock(mutex_);
    return links_;
  }

  bool has_work() override {
    const std::lock_guard lock(mutex_);
    return failure_ || !std::ranges::all_of(open_, &Receipt::has_ended);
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
    if (const auto open = links()) {
      if (const auto error = open->mismatch()) fail(*error);
    }
  }

  // Work cannot be withdrawn from that stream without dropping that of other groups.
  void fail_if_on_buffer_stream() {
    std::unique_lock lock(mutex_);
    const auto last = links_ && links_->buffer_stream() ? last_collective_.lock() : nullptr;
    lock.unlock();
    if (!last || last->stage() >= driver::Stage::kDone) return;
    fail(dist_error(Code::kHccl, "Group '", spec_.name,
                    "' was aborted with a collective unfinished ",
                    "on the stream of its hccl_buffer_name."));
  }

  static bool is_stuck(const std::shared_future<void>& launch) {
    return launch.valid() && launch.wait_for(kCancelPatience) != std::future_status::ready;
  }

  // After the abort, which frees a call that waits for its stream. Only the destruction of its link
  // frees one that is connecting.
  static void free_launch(Links& links, const std::shared_future<void>& launch) {
    const auto deadline = std::chrono::steady_clock::now() + kStuckPatience;
    do {
      links.try_destroy();
    } while (is_stuck(launch) && std::chrono::steady_clock::now() < deadline);
  }

  static void withdraw(const std::set<Stream*>& streams) try {
    for (Stream* stream : streams) stream->abort();
  } catch (const Error& problem) {
    std::fprintf(stderr, "torch_npu: could not withdraw an operation. %s\n", problem.what());
  }

  // Fails what is unfinished, and returns the streams that it is on.
  std::set<Stream*> give_up() {
    // A launch that is under way ends first.
    const std::unique_lock turn(device_->hccl_mutex(), kCancelPatience);
    std::unique_lock lock(mutex_);
    const Receipts open = std::exchange(open_, {});
    lock.unlock();
    std::set<Stream*> streams;
    for (const auto& receipt : open) {
      if (receipt->stage() < driver::Stage::kDone && receipt->give_up())
        streams.insert(&receipt->stream());
    }
    return streams;
  }

  const driver::GroupSpec spec_;
  const std::optional<std::string> rank_table_;
  std::shared_ptr<driver::Bulletin> bulletin_;
  std::atomic<driver::Timeout> next_look_{};

  mutable std::mutex mutex_;
  Device* device_ = nullptr;
  std::shared_ptr<Links> links_;
  Receipts open_;
  std::weak_ptr<Receipt> last_collective_;
  std::shared_future<void> connecting_;
  std::optional<Error> failure_;
  bool is_closed_ = false;
  std::jthread aborting_;
};

}  // namespace

std::unique_ptr<driver::Communicator> create_communicator(const driver::GroupSpec& spec) {
  return std::make_unique<Communicator>(spec);
}

}  // namespace npu::cann
