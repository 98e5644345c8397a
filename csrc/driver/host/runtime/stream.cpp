#include "driver/host/runtime/stream.h"

#include <algorithm>
#include <cstring>
#include "util/thread.h"

namespace npu::host {
namespace {

constexpr auto kWorkerIdleTime = std::chrono::seconds(1);

bool wait_for(const Marks& marks, Deadline deadline) {
  return std::ranges::all_of(marks, [&](const Mark& mark) {
    return mark.counter->condition.wait([&] { return mark.reached(); }, deadline);
  });
}

template <typename Function>
void run_in_order(Stream& stream, Function function) {
  struct Call final : Task {
    explicit Call(Function callee) : callee(std::move(callee)) {}
    bool advance(Deadline) noexcept override {
      callee();
      return true;
    }
    Function callee;
  };
  std::unique_ptr<Task> task = std::make_unique<Call>(std::move(function));
  if (!stream.run_here(task, kUntilEnded)) stream.enqueue(std::move(task));
}

}  // namespace

Stream::~Stream() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  if (worker_.joinable()) worker_.join();
}

void Stream::wait(const driver::Event& event) {
  if (typeid(event) != typeid(Event)) return static_cast<const ForeignEvent&>(event).block(*this);
  const Marks marks = static_cast<const Event&>(event).marks();
  std::lock_guard lock(mutex_);
  for (const Mark& mark : marks) {
    const auto known = std::ranges::find(frontier_, mark.counter, &Mark::counter);
    if (known == frontier_.end()) {
      frontier_.push_back(mark);
    } else {
      known->ticket = std::max(known->ticket, mark.ticket);
    }
  }
  prune();
}

void Stream::copy(void* destination, const void* source, size_t bytes, driver::CopyKind) {
  if (bytes > 0) run_in_order(*this, [=] { std::memmove(destination, source, bytes); });
}

bool Stream::query() {
  if (idle_.load()) return true;
  std::lock_guard lock(mutex_);
  return prune();
}

bool Stream::synchronize(driver::Timeout timeout) {
  return query() || wait_for(frontier(), Clock::now() + timeout);
}

Marks Stream::frontier() {
  if (idle_.load()) return {};
  std::lock_guard lock(mutex_);
  prune();
  return frontier_;
}

void Stream::enqueue(std::unique_ptr<Task> task) {
  std::lock_guard lock(mutex_);
  wake_worker();  // First, because starting a thread can fail.
  Marks after = frontier_;
  queue_.push_back({take_ticket(), std::move(after), std::move(task)});
}

bool Stream::run_here(std::unique_ptr<Task>& task, Deadline pause) {
  std::unique_lock lock(mutex_);
  if (!prune()) return false;
  const uint64_t ticket = take_ticket();
  lock.unlock();

  const bool ended = task->advance(pause);
  if (ended) {
    task.reset();
    finish(ticket);
  }
  lock.lock();
  if (!ended) queue_.push_front({ticket, {}, std::move(task)});
  if (!queue_.empty()) wake_worker();
  prune();
  return true;
}

bool Stream::prune() {
  std::erase_if(frontier_, [](const Mark& mark) { return mark.reached(); });
  idle_.store(frontier_.empty(), std::memory_order_release);
  return frontier_.empty();
}

uint64_t Stream::take_ticket() {
  frontier_.assign(1, Mark{counter_, ++tickets_});
  idle_.store(false, std::memory_order_release);
  return tickets_;
}

void Stream::wake_worker() {
  if (worker_running_) {
    changed_.notify_one();
    return;
  }
  if (worker_.joinable()) worker_.join();
  worker_ = start_thread("npu-stream", [this] { work(); });
  worker_running_ = true;
}

void Stream::finish(uint64_t ticket) {
  counter_->finished.store(ticket);
  counter_->condition.notify_all();
}

void Stream::work() {
  // The task before the first queued one may be running on a caller's thread.
  const auto has_turn = [&] {
    return !queue_.empty() && queue_.front().ticket == counter_->finished.load() + 1;
  };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait_for(lock, kWorkerIdleTime, [&] { return has_turn() || closing_; });
    if (!has_turn()) break;
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    wait_for(entry.after, kUntilEnded);
    entry.task->advance(kUntilEnded);
    entry.task.reset();
    finish(entry.ticket);
    lock.lock();
  }
  worker_running_ = false;
}

void Event::record(driver::Stream& target) {
  auto& stream = static_cast<Stream&>(target);
  std::shared_ptr<Clock::time_point> time;
  if (timing_) {
    time = std::make_shared<Clock::time_point>();
    run_in_order(stream, [time] { *time = Clock::now(); });
  }
  Marks marks = stream.frontier();
  std::lock_guard lock(mutex_);
  marks_ = std::move(marks);
  time_ = std::move(time);
}

bool Event::query() const {
  std::lock_guard lock(mutex_);
  return std::ranges::all_of(marks_, &Mark::reached);
}

bool Event::synchronize(driver::Timeout timeout) const {
  return wait_for(marks(), Clock::now() + timeout);
}

double Event::milliseconds_until(const driver::Event& end) const {
  const auto elapsed = static_cast<const Event&>(end).time() - time();
  return std::chrono::duration<double, std::milli>(elapsed).count();
}

Marks Event::marks() const {
  std::lock_guard lock(mutex_);
  return marks_;
}

Clock::time_point Event::time() const {
  std::lock_guard lock(mutex_);
  if (!time_ || !std::ranges::all_of(marks_, &Mark::reached)) {
    throw framework_error(Code::kValue,
                          "Timing needs two events that were created with enable_timing=True, "
                          "recorded and reached. Call synchronize() on the later one first.");
  }
  return *time_;
}

}  // namespace npu::host
