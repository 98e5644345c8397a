#include "core/errors.h"
#include "distributed/work.h"

namespace npu::hccl {

float Work::getDuration() const {
  raise_if_failed();
  if (unit_.flights.empty()) return 0;
  driver::Timeout start = driver::Timeout::max(), end = driver::Timeout::min();
  for (const auto& flight : unit_.flights) {
    if (!flight->has_ended()) {
      raise(dist_error(Code::kUnavailable, "An operation has no duration until it has ended."));
    }
    start = std::min(start, flight->receipt->started_at());
    end = std::max(end, flight->receipt->ended_at());
  }
  return std::chrono::duration<float, std::milli>(end - start).count();
}

}  // namespace npu::hccl
