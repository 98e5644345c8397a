// Gives a recording to Kineto, the library behind torch.profiler, as activities of the kinds that
// CUDA has. Compiled alone, because only this file needs Kineto's headers.
#define USE_KINETO
#define FMT_HEADER_ONLY 1
#include <fmt/ranges.h>
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include "profiler/recording.h"

namespace npu::trace {
namespace {

using libkineto::ActivityType;
using Activity = libkineto::GenericTraceActivity;
using ActivityTypes = std::set<ActivityType>;

// Of the "torch_npu" object in a trace, and of the arguments of our events.
constexpr int kFormatVersion = 1;
// PyTorch counts its operators from 1, and would take a launch with the same id for one of them.
constexpr int32_t kFirstLaunchId = 1 << 30;

thread_local std::vector<uint64_t> open_operators;
thread_local uint64_t latest_range = 0;

ActivityType type_of(Work work) {
  if (work == Work::kRange) return ActivityType::GPU_USER_ANNOTATION;
  const bool is_copy = work == Work::kCopy || work == Work::kBlockingCopy;
  return is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL;
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(ActivityTypes wanted) : wanted_(std::move(wanted)) {}
  ~Session() override { stop(); }

  void start() override {
    epoch_ = std::chrono::system_clock::now().time_since_epoch() - steady_now();
    Recording::start();
    status_ = libkineto::TraceStatus::RECORDING;
  }

  void stop() override {
    if (status_ != libkineto::TraceStatus::RECORDING) return;
    status_ = libkineto::TraceStatus::PROCESSING;
    result_ = Recording::stop();
    std::ranges::stable_sort(result_.spans, {}, &Span::launched_at);
  }

  // From any thread, and in forked children, so these take no lock.
  void pushCorrelationId(uint64_t id) override { open_operators.push_back(id); }
  void popCorrelationId() override {
    if (!open_operators.empty()) open_operators.pop_back();
  }
  void pushUserCorrelationId(uint64_t id) override {
    latest_range = id;
    for (uint64_t seen = first_range_;
         id < seen && !first_range_.compare_exchange_weak(seen, id);) {
    }
    for (uint64_t seen = last_range_; id > seen && !last_range_.compare_exchange_weak(seen, id);) {
    }
  }

  std::unordered_map<std::string, std::string> getMetadata() override {
    std::vector<std::string> groups;
    for (const auto& [number, group] : result_.groups) {
      groups.push_back(fmt::format("\"{}\": {}", number, group));
    }
    return {{"torch_npu", fmt::format(R"({{"version": {}, "dropped": {}, "groups": {{{}}} }})",
                                      kFormatVersion, result_.dropped, fmt::join(groups, ", "))}};
  }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, epoch_.count(), 0);
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find,
                    int64_t start, int64_t /*end*/) override {
    int32_t id = kFirstLaunchId;
    std::set<std::pair<int64_t, int64_t>> streams;
    for (const Span& span : result_.spans) {
      streams.emplace(span.stream.device_index(), span.stream.id());
      if (span.work == Work::kRange) {
        log(logger, on_stream(span));
      } else {
        log_work(logger, span, id++, find(static_cast<int32_t>(span.caller.op)));
      }
    }
    log_ranges(logger, find);
    int64_t named = -1;
    for (const auto& [device, stream] : streams) {
      // Kineto asks for the first one itself.
      if (std::exchange(named, device) != device &&
          device != result_.spans.front().stream.device_index()) {
        logger.handleDeviceInfo(describe(device), start);
      }
      logger.handleResourceInfo({.id = stream,
                                 .sortIndex = stream,
                                 .deviceId = device,
                                 .name = fmt::format("stream {}", stream)},
                                start);
    }
  }

  // Without one, a CUDA build of torch labels the devices as GPUs.
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    if (result_.spans.empty()) return nullptr;
    return std::make_unique<libkineto::DeviceInfo>(
        describe(result_.spans.front().stream.device_index()));
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return nullptr; }
  std::vector<std::string> errors() override { return {}; }

 private:
  static libkineto::DeviceInfo describe(int64_t device) {
    return {.id = device,
            .sortIndex = libkineto::kExceedMaxPid + device,
            .name = fmt::format("npu:{}", device),
            .label = "NPU"};
  }

  static Activity make(ActivityType type, const std::string& name) {
    static const libkineto::TraceSpan whole(0, 0, "npu");
    return Activity(whole, type, name);
  }

  int64_t unix_time(Time time) const { return (time + epoch_).count(); }

  // The logger keeps a copy.
  void log(libkineto::ActivityLogger& logger, const Activity& activity) const {
    if (wanted_.contains(activity.type())) logger.handleGenericActivity(activity);
  }

  Activity on_stream(const Span& span) const {
    Activity activity = make(type_of(span.work), span.name);
    activity.startTime = unix_time(span.start);
    activity.endTime = unix_time(span.end);
    activity.device = span.stream.device_index();
    activity.resource = static_cast<int32_t>(span.stream.id());
    return activity;
  }

  // The work, and the moment of its launch on the caller's thread, joined by an arrow.
  void log_work(libkineto::ActivityLogger& logger, const Span& span, int32_t id,
                const libkineto::ITraceActivity* op) const {
    Activity launch = make(ActivityType::PRIVATEUSE1_RUNTIME, "npuLaunch");
    launch.startTime = unix_time(span.launched_at);
    // The operator's times come from another clock.
    if (op != nullptr && op->duration() > 2) {
      launch.startTime =
          std::clamp(launch.startTime, op->timestamp() + 1, op->timestamp() + op->duration() - 1);
    }
    launch.endTime = launch.startTime;
    launch.device = libkineto::processId();
    launch.resource = span.caller.thread;
    launch.flow.start = true;

    Activity work = on_stream(span);
    work.addMetadata("device", work.device);
    work.addMetadata("stream", work.resource);
    for (const auto& [key, value] : span.details) work.addMetadata(key, value);
    for (Activity* each : {&launch, &work}) {
      each->id = id;
      each->linked = op;
      each->flow.id = id;
      each->flow.type = libkineto::kLinkAsyncCpuGpu;
      each->addMetadata("correlation", id);
      log(logger, *each);
    }
  }

  // A named range of a thread also shows on each stream, around the work launched within it.
  void log_ranges(libkineto::ActivityLogger& logger,
                  const libkineto::getLinkedActivityCallback& find) const {
    std::set<uint64_t> have_a_stream;
    for (const Span& span : result_.spans) {
      if (span.work == Work::kRange) have_a_stream.insert(span.caller.range);
    }
    for (uint64_t id = first_range_; id <= last_range_; ++id) {
      const libkineto::ITraceActivity* range = find(static_cast<int32_t>(id));
      if (range == nullptr || range->type() != ActivityType::USER_ANNOTATION ||
          have_a_stream.contains(id) || range->name().starts_with("hccl:"))
        continue;
      for (const auto& [stream, extent] : extents_within(*range)) {
        Activity shown =
            on_stream({Work::kRange, range->name(), stream, {}, {}, extent.first, extent.second});
        shown.id = static_cast<int32_t>(id);
        log(logger, shown);
      }
    }
  }

  std::unordered_map<c10::Stream, std::pair<Time, Time>> extents_within(
      const libkineto::ITraceActivity& range) const {
    std::unordered_map<c10::Stream, std::pair<Time, Time>> extents;
    const Time from = Time(range.timestamp()) - epoch_, to = from + Time(range.duration());
    for (auto span = std::ranges::lower_bound(result_.spans, from, {}, &Span::launched_at);
         span != result_.spans.end() && span->launched_at <= to; ++span) {
      if (span->caller.thread != range.resourceId() || span->work == Work::kRange) continue;
      auto& [start, end] = extents.try_emplace(span->stream, span->start, span->end).first->second;
      start = std::min(start, span->start);
      end = std::max(end, span->end);
    }
    return extents;
  }

  const ActivityTypes wanted_;
  Time epoch_{};  // The Unix time at which the steady clock read zero.
  std::atomic<uint64_t> first_range_{UINT64_MAX}, last_range_{0};
  Result result_;
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const ActivityTypes& availableActivities() const override { return types_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const ActivityTypes& wanted, const libkineto::Config&) override {
    if (std::ranges::none_of(types_, [&](ActivityType type) { return wanted.contains(type); }))
      return nullptr;
    return std::make_unique<Session>(wanted);
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t, int64_t, const ActivityTypes& wanted, const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  const std::string name_ = "torch_npu";
  const ActivityTypes types_{ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY,
                             ActivityType::GPU_USER_ANNOTATION, ActivityType::PRIVATEUSE1_RUNTIME};
};

}  // namespace

Caller current_caller() {
  return {libkineto::systemThreadId(), open_operators.empty() ? 0 : open_operators.back(),
          latest_range};
}

void register_with_kineto() {
  torch::profiler::impl::PrivateUse1ProfilerRegistry::instance().registerFactory(
      [] { return std::make_unique<Profiler>(); });
}

}  // namespace npu::trace
