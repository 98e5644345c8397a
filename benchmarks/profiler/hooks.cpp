// For cost.py: prints the nanoseconds that the hooks of one kernel, and of one collective,
// take while no profiler records.
#include <cstdio>

#include "distributed/backend/request.h"
#include "distributed/backend/tracing.h"

namespace {

template <typename Hook>
double nanoseconds(Hook hook) {
  constexpr int kCalls = 10'000'000, kRounds = 5;
  std::chrono::duration<double, std::nano> least = std::chrono::hours(1);
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) {
      hook();
      asm volatile("" ::: "memory");
    }
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count() / kCalls;
}

}  // namespace

int main() {
  using namespace npu;
  const c10::Stream stream(c10::Stream::DEFAULT, c10::Device(kNpu, 0));
  const double kernel =
      nanoseconds([&] { const trace::Scope traced(trace::Work::kHostKernel, "add", stream); });
  const double collective = nanoseconds([] {
    const auto traced = hccl::trace_call({}, 0);
    if (trace::is_on()) std::abort();
    if (trace::is_on()) std::abort();
  });
  std::printf("%f %f\n", kernel, collective);
}
