#include "driver/host/faults/fault_setting.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "util/error.h"
#include "util/settings.h"

namespace npu::host {
namespace {

constexpr size_t kLongestSetting = 16 << 10;
constexpr double kLargestFactor = 1e9;

struct FaultSyntax {
  std::string_view name;
  FaultKind kind;
  bool is_link;
  bool is_slow;
  const char* example;
};

constexpr FaultSyntax kForms[] = {
    {"bitflip", FaultKind::kBitFlip, false, false, "device=3"},
    {"slow_device", FaultKind::kSlowDevice, false, true, "device=2,factor=5"},
    {"bad_link", FaultKind::kBadLink, true, false, "devices=1-2"},
    {"slow_link", FaultKind::kSlowLink, true, true, "devices=1-2,factor=20"},
    {"uce", FaultKind::kUce, false, false, "device=0"},
};

// Takes what precedes the separator off `text`, and returns it without blanks at its ends.
std::string_view take_until(std::string_view& text, char separator) {
  constexpr std::string_view kBlank = " \t\r\n";
  std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  head.remove_prefix(std::min(head.size(), head.find_first_not_of(kBlank)));
  return head.substr(0, head.find_last_not_of(kBlank) + 1);
}

class Entry {
 public:
  explicit Entry(std::string_view text) : text_(text) {
    const std::string_view name = take_until(text, ':');
    const FaultSyntax* form = std::ranges::find(kForms, name, &FaultSyntax::name);
    if (form == std::end(kForms)) {
      refuse("it must start with bitflip, slow_device, bad_link, slow_link or uce, and a colon");
    }
    form_ = form;
    while (!text.empty()) {
      std::string_view value = take_until(text, ',');
      if (value.empty()) continue;
      const std::string_view key = take_until(value, '=');
      if (!options_.emplace(key, take_until(value, ',')).second) refuse(key, " is given twice");
    }
  }

  FaultSetting read(int installed) {
    FaultSetting fault{form_->kind};
    if (form_->is_link) {
      std::string_view ends = *take("devices", /*is_needed=*/true);
      const int one = number(take_until(ends, '-'), "each end of the link", 0, installed - 1);
      const int other = number(take_until(ends, ','), "each end of the link", 0, installed - 1);
      if (one == other) refuse("a link joins two different devices");
      fault.device = std::min(one, other);
      fault.peer = std::max(one, other);
    } else {
      fault.device = number(*take("device", /*is_needed=*/true), "device", 0, installed - 1);
    }
    if (form_->is_slow) {
      fault.factor = number(*take("factor", /*is_needed=*/true), "factor", 1.0, kLargestFactor);
    }
    if (const auto after = take("after")) {
      fault.after = number<uint64_t>(*after, "after", 0, INT64_MAX);
    }
    if (const auto rate = take("rate")) fault.rate = number(*rate, "rate", 0.0, 1.0);
    if (!options_.empty()) refuse("it has no option '", options_.begin()->first, "'");
    return fault;
  }

 private:
  std::optional<std::string_view> take(std::string_view key, bool is_needed = false) {
    const auto option = options_.extract(key);
    if (option) return option.mapped();
    if (is_needed) refuse("it needs '", key, "='");
    return std::nullopt;
  }

  template <typename Number>
  Number number(std::string_view text, const char* what, Number lowest, Number highest) const {
    Number value{};
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, value);
    if (parsed.ec != std::errc() || parsed.ptr != end || !(value >= lowest && value <= highest)) {
      refuse(what, " must be a ", std::is_integral_v<Number> ? "whole " : "", "number from ",
             lowest, " to ", highest);
    }
    return value;
  }

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... reason) const {
    const FaultSyntax& form = form_ ? *form_ : kForms[0];
    throw framework_error(Code::kValue, "The fault '", text_,
                          "' in TORCH_NPU_FAULTS is not valid: ", reason..., ". Write it like ",
                          form.name, ":", form.example,
                          ", with after=N and rate=P if you like, and ';' between faults.");
  }

  const std::string_view text_;
  const FaultSyntax* form_ = nullptr;
  std::map<std::string_view, std::string_view> options_;
};

}  // namespace

std::vector<FaultSetting> read_fault_settings(int installed_devices) {
  const std::string setting = settings::lowered(settings::text("TORCH_NPU_FAULTS").value_or(""));
  if (setting.size() > kLongestSetting) {
    throw framework_error(Code::kValue, "TORCH_NPU_FAULTS is longer than ", kLongestSetting,
                          " bytes.");
  }
  std::vector<FaultSetting> faults;
  for (std::string_view rest = setting; !rest.empty();) {
    const std::string_view entry = take_until(rest, ';');
    if (!entry.empty()) faults.push_back(Entry(entry).read(installed_devices));
  }
  return faults;
}

}  // namespace npu::host
