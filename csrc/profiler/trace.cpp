#include "profiler/trace.h"

#include "core/graph/capture.h"
#include "profiler/recording.h"

namespace npu::trace {
namespace {

bool runs_here(Work work) {
  return work == Work::kHostKernel || work == Work::kBlockingCopy;
}

std::string shown_name(Work work, std::string_view name) {
  if (work != Work::kHostKernel) return std::string(name);
  if (const size_t colons = name.find("::"); colons != name.npos) name.remove_prefix(colons + 2);
  return "host::" + std::string(name);
}

// A host kernel that launches others counts once.
thread_local bool is_in_host_kernel = false;

}  // namespace

std::atomic<bool> is_recording{false};

struct Scope::Open {
  std::shared_ptr<Recording> recording;
  Span span;
  StreamClock::Timestamp start;
};

void Scope::begin(Work work, std::string_view name, c10::Stream stream, size_t bytes) noexcept {
  auto recording = Recording::current();
  // What is enqueued on a captured stream does not run.
  if (!recording || (!runs_here(work) && capture_of(stream))) return;
  if (work == Work::kHostKernel && std::exchange(is_in_host_kernel, true)) return;
  open_ = new Open{
      recording, {work, shown_name(work, name), stream, current_caller(), steady_now()}, {}};
  if (bytes > 0) open_->span.details.emplace_back("bytes", std::to_string(bytes));
  if (!runs_here(work)) open_->start = recording->place(stream);
}

void Scope::end() noexcept {
  const std::unique_ptr<Open> open(open_);
  auto& [recording, span, start] = *open;
  if (span.work == Work::kHostKernel) is_in_host_kernel = false;
  if (in_bad_fork()) return;
  if (!runs_here(span.work)) return recording->add_enqueued(std::move(span), std::move(start));
  span.start = span.launched_at;
  span.end = steady_now();
  recording->add_timed(std::move(span));
}

void add(Collective collective, c10::Stream stream) noexcept {
  if (const auto recording = Recording::current()) {
    recording->add_collective(std::move(collective), stream);
  }
}

// Kineto rewrites backslashes, so what would need one becomes a question mark.
std::string in_quotes(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char each : text) {
    json += each < ' ' || each == '"' || each == '\\' ? '?' : static_cast<char>(each);
  }
  return json + '"';
}

}  // namespace npu::trace
