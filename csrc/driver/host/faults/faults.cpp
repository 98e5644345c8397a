#include "driver/host/faults/faults.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <mutex>
#include <thread>

namespace npu::host {
namespace {

using std::chrono::steady_clock;
using namespace std::chrono_literals;

// SplitMix64's step.
uint64_t scrambled(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

class Trigger {
 public:
  explicit Trigger(const FaultSetting& fault) : setting(fault) {
    for (uint64_t part : {static_cast<uint64_t>(fault.kind), static_cast<uint64_t>(fault.device),
                          static_cast<uint64_t>(fault.peer), std::bit_cast<uint64_t>(fault.rate)}) {
      seed_ = scrambled(seed_ ^ part);
    }
  }

  std::optional<uint64_t> draw() {
    const uint64_t number = operations_++;
    const uint64_t random = scrambled(seed_ + number);
    const double chance = static_cast<double>(random >> 11) * 0x1p-53;
    if (number < setting.after || chance >= setting.rate) return std::nullopt;
    if (setting.kind == FaultKind::kUce && has_fired_.exchange(true)) return std::nullopt;
    return scrambled(random);
  }

  const FaultSetting setting;

 private:
  uint64_t seed_ = 0;
  std::atomic<uint64_t> operations_{0};
  std::atomic<bool> has_fired_{false};
};

// Filled before the first device opens. Work may run after static destructors.
std::deque<Trigger>& triggers() {
  static auto& all = *new std::deque<Trigger>;
  return all;
}

}  // namespace

void load_faults(int installed_devices) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static bool is_loaded = false;
  if (is_loaded) return;
  for (const FaultSetting& fault : read_fault_settings(installed_devices)) {
    triggers().emplace_back(fault);
  }
  for (const Trigger& trigger : triggers()) {
    (trigger.setting.peer < 0 ? has_device_faults : has_link_faults) = true;
  }
  is_loaded = true;
}

std::optional<InjectedFault> injected_fault(FaultKind kind, int device, int peer) {
  if (peer >= 0 && peer < device) std::swap(device, peer);
  std::optional<InjectedFault> worst;
  for (Trigger& trigger : triggers()) {
    const FaultSetting& fault = trigger.setting;
    if (fault.kind != kind || fault.device != device || fault.peer != peer) continue;
    const auto random = trigger.draw();
    if (random && (!worst || fault.factor > worst->factor)) worst = {fault.factor, *random};
  }
  return worst;
}

Delay::Delay(steady_clock::time_point start, double factor) {
  const std::chrono::duration<double> longest = 24h * 365, taken = steady_clock::now() - start;
  end_ = start + std::chrono::ceil<steady_clock::duration>(std::min(taken * factor, longest));
}

bool Delay::spin() const {
  // A sleep overshoots by about this much, which would slow small operations far too much.
  constexpr auto kSpin = 100us;
  const steady_clock::duration left = end_ - steady_clock::now();
  if (left > kSpin)
    std::this_thread::sleep_for(std::min<decltype(left - kSpin)>(left - kSpin, 20ms));
  return left > 0ns;
}

}  // namespace npu::host
