#include "driver/host/collectives/link_faults.h"

#include <algorithm>

namespace npu::host {

void LinkFaults::expect(int source) {
  if (!has_link_faults || operation_.outputs.empty()) return;
  if (driver::span_for(operation_.outputs, source).count == 0) return;
  const int here = group_.device().physical_id();
  const int there = group_.control().slot(group_.topology().slot_of[source]).device.load() - 1;
  if (const auto slow = injected_fault(FaultKind::kSlowLink, here, there))
    slow_.emplace_back(source, *slow);
  if (const auto bad = injected_fault(FaultKind::kBadLink, here, there))
    bad_.emplace_back(source, *bad);
}

void LinkFaults::hold_back(int source, Clock::time_point start) const {
  double factor = 1;
  for (const auto& [rank, slow] : slow_) {
    if (source == kEverySource || source == rank) factor = std::max(factor, slow.factor);
  }
  for (const Delay delay(start, factor); delay.spin();) group_.check();
}

void LinkFaults::corrupt() const {
  const driver::DType& dtype = operation_.dtype;
  // The highest bit below the sign, so that no rounding hides it.
  const std::byte bit{dtype.arithmetic == driver::Arithmetic::kBool ? uint8_t{1} : uint8_t{0x40}};
  for (const auto& [source, bad] : bad_) {
    const driver::Span& span = driver::span_for(operation_.outputs, source);
    static_cast<std::byte*>(span.data)[(bad.random % span.count + 1) * dtype.size - 1] ^= bit;
  }
}

}  // namespace npu::host
