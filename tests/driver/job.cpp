#include "job.h"

#include <barrier>
#include <thread>

#include "check.h"
#include "driver/cann/driver.h"
#include "driver/host/driver.h"
#include "thread_network.h"
#include "util/settings.h"

namespace npu::test {

using driver::CopyKind;

driver::Driver& the_driver() {
  static const auto instance = is_host() ? host::create_driver() : cann::create_driver();
  return *instance;
}

bool is_host() {
  return settings::text("TORCH_NPU_DRIVER") != "cann";
}

namespace {

class ThreadStore final : public driver::KeyValueStore {
 public:
  std::string name() const override { return "test"; }
  int64_t add(const std::string& key, int64_t amount) override {
    const std::lock_guard lock(mutex_);
    return sums_[key] += amount;
  }
  void post(const std::string& key, const std::string& text) override {
    const std::lock_guard lock(mutex_);
    texts_[key] = text;
  }
  std::string read(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    return texts_[key];
  }
  void remove(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    sums_.erase(key);
    texts_.erase(key);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int64_t> sums_;
  std::map<std::string, std::string> texts_;
};

}  // namespace

Buffer::Buffer(driver::Device& device, const std::vector<int32_t>& values)
    : device_(device), count_(values.size()), data_(device.allocate(4 * count_ + 1)) {
  check(data_ != nullptr);
  device_.copy(data_, values.data(), 4 * count_, CopyKind::kHostToDevice);
}

std::vector<driver::Span> Buffer::split(int parts) const {
  std::vector<driver::Span> spans;
  for (int i = 0; i < parts; ++i) {
    spans.push_back({static_cast<int32_t*>(data_) + count_ / parts * i, count_ / parts});
  }
  return spans;
}

std::vector<int32_t> Buffer::read() const {
  std::vector<int32_t> values(count_);
  device_.copy(values.data(), data_, 4 * count_, CopyKind::kDeviceToHost);
  return values;
}

std::shared_ptr<driver::LaunchStatus> Rank::launch(const driver::Operation& operation,
                                                   driver::Stream& on) {
  const driver::Launch unit[] = {{operation, &on}};
  const auto status = communicator.launch(unit).front();
  check(communicator.finish_launch(kLong));
  return status;
}

driver::Stage Rank::run(const driver::Operation& operation, bool here) {
  auto status = here ? communicator.run_here({operation, &stream}) : nullptr;
  if (!status) status = launch(operation, stream);
  check(stream.synchronize(kLong));
  return status->stage();
}

void run_job(const std::string& nodes, const std::function<void(Rank&)>& body) {
  const int size = static_cast<int>(nodes.size());
  std::barrier barrier(size);
  std::vector<std::string> cards(size);
  std::vector<int> global_ranks;
  for (int rank = 0; rank < size; ++rank) global_ranks.push_back(rank);
  Wires wires(size);
  const auto notes = std::make_shared<ThreadStore>();

  const auto rank_main = [&](int rank) {
    const auto device = the_driver().open(rank);
    // They outlive the communicator, as the device core's do.
    const auto stream = device->create_stream(), second = device->create_stream(),
               third = device->create_stream();
    const auto communicator = the_driver().create_communicator({
        .name = "test",
        .rank = rank,
        .global_ranks = global_ranks,
        .config = {},
        .timeout = kLong,
        // A card ends with the node's identity, and threads cannot differ in their environment.
        .all_gather =
            [&](const std::string& mine) {
              cards[rank] = mine + nodes[rank];
              barrier.arrive_and_wait();
              return cards;
            },
        .connect_network = [&](bool) { return std::make_shared<ThreadNetwork>(wires, rank); },
        .open_store = [&] { return notes; },
    });
    communicator->bind(*device);
    Rank me{rank,    size,   *device,       *stream,
            *second, *third, *communicator, [&] { barrier.arrive_and_wait(); }};
    body(me);
    me.barrier();
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(rank_main, rank);
}

}  // namespace npu::test
