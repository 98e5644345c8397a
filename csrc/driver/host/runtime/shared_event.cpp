#include "driver/host/runtime/shared_event.h"

#include <array>

#include "util/shared_file.h"

namespace npu::host {
namespace {

constexpr const char* kEventLabel = "torch_npu-event-1";  // Ends with the layout's version.
constexpr auto kLivenessPeriod = std::chrono::milliseconds(100);

// Valid when zeroed. Records are numbered from 1. They take turns at the slots, because those on
// different streams may be reached in any order.
struct Page {
  struct Slot {
    Counter reached;
    std::atomic<uint64_t> recorder;
    std::atomic<uint64_t> failed;  // The last record that followed failed work.
  };

  std::atomic<uint64_t> members;
  std::atomic<uint64_t> started;
  std::atomic<uint64_t> latest;
  std::array<Slot, 120> slots;
};

void raise_to(std::atomic<uint64_t>& value, uint64_t least) {
  for (uint64_t seen = value; seen < least && !value.compare_exchange_weak(seen, least);) {
  }
}

// One opening of the page. It locks the byte of its number, which shows others that it is alive.
class Member {
 public:
  Member(Fd file, driver::Fault& fault)
      : file_(std::move(file)),
        mapping_(Mapping::of(file_, Mapping::kReadWrite)),
        page_(*reinterpret_cast<Page*>(mapping_->data())),
        number_(++page_.members),
        fault_(fault) {
    if (!try_lock_byte(file_, number_, ByteLock::kExclusive)) throw system_error("share an event");
  }

  const Fd& file() const { return file_; }
  driver::Fault& fault() const { return fault_; }
  uint64_t latest() const { return page_.latest; }

  uint64_t start_record() const {
    const uint64_t record = ++page_.started;
    slot(record).recorder = number_;
    raise_to(page_.latest, record);
    return record;
  }

  void finish_record(uint64_t record) const {
    if (fault_.peek()) slot(record).failed = record;
    raise_to(slot(record).reached.finished, record);
    slot(record).reached.condition.notify_all();
  }

  // False if the deadline came first. Throws if the work before the record has been lost.
  bool wait(uint64_t record, Deadline deadline) const {
    if (record == 0) return true;
    Page::Slot& place = slot(record);
    const auto is_reached = [&] { return place.reached.finished >= record; };
    while (!place.reached.condition.wait(is_reached,
                                         std::min(deadline, Clock::now() + kLivenessPeriod))) {
      const uint64_t recorder = place.recorder;
      if (recorder != number_ && !is_locked_by_another(file_, recorder) && !is_reached()) {
        throw framework_error(Code::kNotFound,
                              "The process that recorded a shared event exited before its stream "
                              "reached the event.");
      }
      if (Clock::now() >= deadline) return false;
    }
    if (place.failed == record) {
      throw framework_error(Code::kUnavailable,
                            "The work before a shared event failed. The process that recorded the "
                            "event has the cause.");
    }
    return true;
  }

 private:
  Page::Slot& slot(uint64_t record) const { return page_.slots[record % page_.slots.size()]; }

  const Fd file_;
  const std::shared_ptr<const Mapping> mapping_;
  Page& page_;
  const uint64_t number_;
  driver::Fault& fault_;
};

struct RecordTask : Task {
  RecordTask(std::shared_ptr<Member> member, uint64_t record)
      : member(std::move(member)), record(record) {}

  const std::shared_ptr<Member> member;
  const uint64_t record;
};

struct SignalTask final : RecordTask {
  using RecordTask::RecordTask;

  bool advance(Deadline) noexcept override {
    member->finish_record(record);
    return true;
  }
};

struct WaitTask final : RecordTask {
  using RecordTask::RecordTask;

  bool advance(Deadline pause) noexcept override {
    try {
      return member->wait(record, pause);
    } catch (const Error& error) {
      member->fault().set(error, this);
      member->fault().retire(this);
      return true;
    }
  }
};

void start_on(Stream& stream, std::unique_ptr<Task> task) {
  if (!stream.run_here(task, Clock::now())) stream.enqueue(std::move(task));
}

class SharedEvent final : public ForeignEvent {
 public:
  SharedEvent(Fd file, driver::Fault& fault)
      : member_(std::make_shared<Member>(std::move(file), fault)) {}

  void record(driver::Stream& stream) override {
    start_on(static_cast<Stream&>(stream),
             std::make_unique<SignalTask>(member_, member_->start_record()));
  }
  void block(Stream& stream) const override {
    start_on(stream, std::make_unique<WaitTask>(member_, member_->latest()));
  }
  bool query() const override { return synchronize({}); }
  bool synchronize(driver::Timeout timeout) const override {
    return member_->wait(member_->latest(), Clock::now() + timeout);
  }
  double milliseconds_until(const driver::Event&) const override {
    throw framework_error(Code::kNotSupported, "An interprocess event has no timing.");
  }
  std::string export_handle() const override { return to_handle(address_of(member_->file())); }

 private:
  const std::shared_ptr<Member> member_;
};

}  // namespace

std::unique_ptr<driver::Event> create_shared_event(driver::Fault& fault) {
  return std::make_unique<SharedEvent>(create_memory_file(kEventLabel, sizeof(Page)), fault);
}

std::unique_ptr<driver::Event> import_event(const std::string& handle, driver::Fault& fault) {
  return std::make_unique<SharedEvent>(
      open_shared_file(from_handle<FileAddress>(handle), kEventLabel), fault);
}

}  // namespace npu::host
