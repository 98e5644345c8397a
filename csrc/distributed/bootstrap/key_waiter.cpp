#include "distributed/bootstrap/key_waiter.h"

#include <condition_variable>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "distributed/bootstrap/store_frames.h"
#include "util/thread.h"

namespace npu::hccl {
namespace {

// Deadlines are the caller's. This is about the most that poll(2) takes.
constexpr auto kLongestStoreWait = std::chrono::days(20);
constexpr auto kShortestPause = std::chrono::microseconds(100);
constexpr auto kReleasePause = std::chrono::milliseconds(50);
constexpr int kReleaseAttempts = 20;
constexpr int kMostRanksThatPoll = 8;

}  // namespace

struct KeyWaiter::Shared {
  void serve(const c10::intrusive_ptr<c10d::Store>& store) {
    const WithoutFrames quiet;
    try {
      const auto own = SpareConnections::clone(store);
      for (std::vector<std::string> next; !(next = take_keys()).empty();) {
        own->wait(next, kLongestStoreWait);
        change([&] { keys.clear(); });
      }
    } catch (const std::exception&) {
      // If the store has failed, the caller's next look says so.
    }
    change([&] {
      keys.clear();
      has_ended = true;
    });
  }

  // None once it is closed.
  std::vector<std::string> take_keys() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return is_closed || !keys.empty(); });
    return is_closed ? std::vector<std::string>() : keys;
  }

  void change(c10::function_ref<void()> how) {
    {
      const std::lock_guard lock(mutex);
      how();
    }
    changed.notify_all();
  }

  std::mutex mutex;  // Guards the rest, and is never held for a request to the store.
  std::condition_variable changed;
  std::vector<std::string> keys;  // That the thread has yet to see.
  bool is_closed = false;
  bool has_ended = false;
};

KeyWaiter::KeyWaiter(c10::intrusive_ptr<AuthenticatedStore> store, int size)
    : store_(std::move(store)),
      size_(size),
      spares_(SpareConnections::of(store_->wrapped())),
      shared_(std::make_shared<Shared>()) {}

KeyWaiter::~KeyWaiter() {
  if (!thread_.joinable()) return;
  try {
    release_thread();
  } catch (const std::exception&) {
    // A store that has failed ends the thread's wait by itself.
  }
  std::unique_lock lock(shared_->mutex);
  const bool has_ended =
      shared_->changed.wait_for(lock, kReleasePause, [&] { return shared_->has_ended; });
  lock.unlock();
  has_ended ? thread_.join() : thread_.detach();
}

void KeyWaiter::release_thread() {
  using Value = AuthenticatedStore::Value;
  std::vector<std::string> keys;
  shared_->change([&] {
    shared_->is_closed = true;
    keys = shared_->keys;
  });
  // More than once, since a sibling that gives up too may remove the key before this thread asks.
  for (int attempt = 0; attempt < kReleaseAttempts; ++attempt) {
    for (const std::string& key : keys) {
      store_->update(key, [](const Value& old) { return old ? Value() : Value(""); });
      // With USE_LIBUV=0 a compare-and-set wakes nobody.
      if (attempt > 0) store_->wrapped()->append(key, {});
    }
    std::unique_lock lock(shared_->mutex);
    if (shared_->changed.wait_for(lock, kReleasePause, [&] { return shared_->has_ended; })) break;
  }
  for (const std::string& key : keys) {
    if (store_->has({key}) && store_->look_up(key).value_or("").empty()) store_->deleteKey(key);
  }
}

void KeyWaiter::start() {
  // A FileStore's wait polls too, and each clone that goes counts toward the removal of its file.
  const bool is_file = dynamic_cast<c10d::FileStore*>(root_store(store_).get()) != nullptr;
  if (is_file || (size_ <= kMostRanksThatPoll && !(spares_ && spares_->has_any()))) return;
  thread_ = start_thread("hccl-store-wait",
                         [shared = shared_, store = store_->wrapped()] { shared->serve(store); });
}

void KeyWaiter::expect(std::vector<std::string> keys) {
  expected_at_ = looked_at_ = Clock::now();
  has_seen_keys_ = false;
  if (!thread_.joinable()) start();
  shared_->change([&] {
    is_polling_ = !thread_.joinable() || shared_->has_ended || !shared_->keys.empty();
    if (!is_polling_) shared_->keys = std::move(keys);
  });
}

bool KeyWaiter::await(Seconds slice) {
  if (is_polling_) {
    // Overshoots by an eighth at most. The more ranks poll, the more seldom each does.
    const Seconds longest(0.05 + size_ / 20'000.0);
    const Seconds pause =
        std::clamp<Seconds>((looked_at_ - expected_at_) / 8, kShortestPause, longest);
    const Seconds left = pause - (Clock::now() - looked_at_);
    std::this_thread::sleep_for(std::min(left, slice));
    if (left > slice) return false;
  } else {
    std::unique_lock lock(shared_->mutex);
    const auto have_come = [&] { return shared_->keys.empty(); };
    if (slice > Seconds()) shared_->changed.wait_for(lock, slice, have_come);
    if (!have_come()) return false;
    is_polling_ = true;
    has_seen_keys_ = !shared_->has_ended;
  }
  looked_at_ = Clock::now();
  return true;
}

}  // namespace npu::hccl
