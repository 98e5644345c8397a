#include "profiler/recording.h"

#include <algorithm>

namespace npu::trace {
namespace {

// Of one stream. To wait for room instead could deadlock a job.
constexpr size_t kMaxPending = 8192;
// PyTorch has synchronised the current device by then. This is for the others.
constexpr auto kStopTimeout = std::chrono::seconds(1);

std::mutex current_mutex;
// Never destroyed, since its events must not outlive the vendor's runtime.
auto& current_recording = *new std::shared_ptr<Recording>;

bool has_reached(const StreamClock::Timestamp& stamp, Time timeout) try {
  return !stamp || stamp.event->query() || (timeout > Time() && stamp.event->synchronize(timeout));
} catch (const std::exception&) {
  return true;  // To read it will fail too.
}

// A card's launch status knows how long the operation took, but only when its end was noticed.
void time_collective(Span& span, const driver::LaunchStatus& status,
                     const StreamClock::Timestamp* end) {
  const driver::Stage stage = status.stage();
  const bool has_ended = stage >= driver::Stage::kDone;
  span.end = has_ended ? status.ended_at() : steady_now();
  span.start = status.started_at() == Time() ? span.end : status.started_at();
  if (stage != driver::Stage::kDone) {
    span.details.emplace_back("state", in_quotes(has_ended ? "failed" : "unfinished"));
  } else if (end != nullptr) {
    const Time delay = std::max(span.end - end->time(), Time());
    span.start -= delay;
    span.end -= delay;
  }
}

// An end that an event gave can be late: by the sync point's error, or by the rest of a batch.
void remove_overlaps(std::vector<Span>& spans) {
  std::ranges::stable_sort(spans, {}, &Span::end);
  std::unordered_map<c10::Stream, Time> next_start;
  for (auto span = spans.rbegin(); span != spans.rend(); ++span) {
    if (span->work == Work::kRange) continue;
    Time& next = next_start.try_emplace(span->stream, Time::max()).first->second;
    if (span->end > next && (span->work == Work::kKernel || span->work == Work::kCopy)) {
      span->start -= span->end - next;
      span->end = next;
    }
    next = span->start;
  }
}

}  // namespace

void Recording::start() {
  const std::lock_guard lock(current_mutex);
  current_recording = std::make_shared<Recording>();
  is_recording = true;
}

Result Recording::stop() {
  is_recording = false;
  if (in_bad_fork()) return {};
  std::unique_lock lock(current_mutex);
  const auto recording = std::exchange(current_recording, nullptr);
  lock.unlock();
  return recording ? recording->finish() : Result();
}

std::shared_ptr<Recording> Recording::current() {
  if (in_bad_fork()) return nullptr;
  const std::lock_guard lock(current_mutex);
  return current_recording;
}

StreamClock::Timestamp Recording::place(c10::Stream stream) {
  const std::lock_guard lock(mutex_);
  return try_to_place(stream);
}

StreamClock::Timestamp Recording::try_to_place(c10::Stream stream) try {
  if (has_finished_) return {};
  std::deque<Pending>& queue = pending_[stream];
  for (; !queue.empty() && has_reached(queue.front().end, {}); queue.pop_front()) {
    collect(queue.front(), {});
  }
  return queue.size() < kMaxPending ? clock_.place(stream) : StreamClock::Timestamp();
} catch (const std::exception&) {
  return {};
}

void Recording::add_timed(Span span) {
  const std::lock_guard lock(mutex_);
  if (!has_finished_) result_.spans.push_back(std::move(span));
}

void Recording::add_enqueued(Span span, StreamClock::Timestamp start) {
  const std::lock_guard lock(mutex_);
  follow({std::move(span), std::move(start), {}, nullptr});
}

void Recording::add_collective(Collective collective, c10::Stream stream) {
  Span span{Work::kKernel, std::move(collective.name), stream, current_caller(),
            collective.called_at};
  span.details = std::move(collective.details);
  const std::lock_guard lock(mutex_);
  if (std::string& group = result_.groups[collective.group]; group.empty()) {
    group = collective.describe_group();
  }
  follow({std::move(span), {}, {}, std::move(collective.status)});
}

void Recording::follow(Pending pending) {
  if (has_finished_) return;
  const c10::Stream stream = pending.span.stream;
  if (pending.start || pending.status) pending.end = try_to_place(stream);
  if (pending.end) {
    pending_[stream].push_back(std::move(pending));
  } else {
    collect(pending, {});
  }
}

void Recording::collect(Pending& pending, Time timeout) try {
  auto& [span, start, end, status] = pending;
  const bool is_timed = end && has_reached(end, timeout);
  if (status) {
    time_collective(span, *status, is_timed ? &end : nullptr);
  } else if (is_timed) {
    span.start = start.time();
    span.end = span.start + end.since(start);
  } else {
    ++result_.dropped;
    return;
  }
  if (is_timed) {
    clock_.recycle(std::move(start), span.stream.device_index());
    clock_.recycle(std::move(end), span.stream.device_index());
  }
  result_.spans.push_back(std::move(span));
} catch (const std::exception&) {
  ++result_.dropped;
}

Result Recording::finish() {
  const std::lock_guard lock(mutex_);
  has_finished_ = true;
  const Time deadline = steady_now() + kStopTimeout;
  for (auto& [stream, queue] : pending_) {
    for (Pending& pending : queue) collect(pending, deadline - steady_now());
  }
  pending_.clear();
  clock_ = {};
  remove_overlaps(result_.spans);
  if (result_.dropped > 0) {
    TORCH_WARN("The profile lacks ", result_.dropped,
               " kernels or copies, so its device times are too low. Their stream was over ",
               kMaxPending,
               " launches behind or still busy at the end, or their device had failed.");
  }
  return std::exchange(result_, {});
}

}  // namespace npu::trace
