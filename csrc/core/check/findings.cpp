#include "core/check/findings.h"

#include <fcntl.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "util/settings.h"

namespace npu::findings {
namespace {

constexpr char kVariable[] = "TORCH_NPU_CHECK_DIR";
constexpr std::array kKindNames{"race", "refused", "fallback", "synchronization", "float64"};

// One JSON object a line. Stacks and findings are written once, and named by number after that.
class Log {
 public:
  explicit Log(const std::string& folder) {
    std::string path = folder + "/XXXXXX.jsonl";
    file_ = mkostemps(path.data(), /*suffixlen=*/6, O_CLOEXEC | O_APPEND);
    if (file_ < 0) throw system_error("Creating a file in TORCH_NPU_CHECK_DIR, " + folder + ",");
    append({{"type", "process"}, {"pid", getpid()}});
  }

  void append(const nlohmann::json& record) const {
    const auto line = record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
    if (::write(file_, line.data(), line.size()) == std::ssize(line)) return;
    // Callers cannot all throw, and a check that has lost a finding must not pass.
    std::perror("torch-npu check cannot write its findings");
    std::_Exit(1);
  }

  size_t number_of(const CallStack* stack) {
    const auto [entry, is_new] = stacks_.emplace(stack, stacks_.size());
    if (!is_new) return entry->second;
    auto frames = nlohmann::json::array();
    for (const auto& [file, function, line, is_users] : *stack) {
      frames.push_back({file, function, line, is_users});
    }
    append({{"type", "stack"}, {"frames", frames}});
    return entry->second;
  }

  size_t number_of(const Finding& finding, const CallStack* stack) {
    const auto [entry, is_new] = findings_.try_emplace(
        {finding.kind, finding.subject, stack, finding.earlier}, findings_.size());
    if (!is_new) return entry->second;
    nlohmann::json record{
        {"type", "finding"},          {"kind", kKindNames[static_cast<size_t>(finding.kind)]},
        {"subject", finding.subject}, {"text", finding.text},
        {"remedy", finding.remedy},   {"stack", number_of(stack)}};
    if (finding.earlier != nullptr) record["earlier"] = number_of(finding.earlier);
    append(record);
    return entry->second;
  }

  std::mutex mutex;
  std::map<int, int64_t> peaks;  // By device.

 private:
  int file_;
  std::map<const CallStack*, size_t> stacks_;
  std::map<std::tuple<Kind, std::string, const CallStack*, const CallStack*>, size_t> findings_;
};

Log* findings_log = nullptr;

}  // namespace

std::atomic<bool> is_started{false};

bool is_wanted() {
  return settings::text(kVariable).has_value();
}

void start() {
  if (is_on()) return;
  findings_log = new Log(std::getenv(kVariable));
  if (const auto rank = settings::integer("RANK", -1, INT32_MAX); rank >= 0) note_rank(*rank);
  pthread_atfork(nullptr, nullptr, [] { is_started = false; });
  is_started = true;
}

void report(const Finding& finding, const CallStack* stack) {
  if (FusedKernel::is_running() && finding.kind > Kind::kRefused) return;
  count_step();
  const std::lock_guard lock(findings_log->mutex);
  findings_log->append({{"type", "seen"}, {"finding", findings_log->number_of(finding, stack)}});
}

void report_refusal(const std::string& message, const CallStack* stack) {
  const std::string whole = message.substr(0, message.rfind(" (TORCH_NPU_HOST_STRICT"));
  const size_t subject_end = whole.find(": "), remedy = whole.rfind(". ") + 2;
  report({Kind::kRefused, whole.substr(0, subject_end), whole.substr(0, remedy - 1),
          whole.substr(remedy)},
         stack);
}

void count_step() {
  static std::atomic<int> latest_pass{-1}, counted_pass{-1};
  if (const int pass = torch::autograd::get_current_graph_task_id(); pass != -1) {
    latest_pass = pass;
  } else if (const int ended = latest_pass; counted_pass.exchange(ended) != ended) {
    const std::lock_guard lock(findings_log->mutex);
    findings_log->append({{"type", "step"}});
  }
}

void note_rank(int rank) {
  const std::lock_guard lock(findings_log->mutex);
  findings_log->append({{"type", "rank"}, {"rank", rank}});
}

void note_allocated(int device, int64_t bytes) {
  const std::lock_guard lock(findings_log->mutex);
  if (bytes <= findings_log->peaks[device]) return;
  findings_log->peaks[device] = bytes;
  const size_t stack = findings_log->number_of(latest_call_stack());
  findings_log->append({{"type", "peak"}, {"device", device}, {"bytes", bytes}, {"stack", stack}});
}

}  // namespace npu::findings
