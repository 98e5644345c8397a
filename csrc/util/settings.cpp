#include "util/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string_view>

#include "util/error.h"

namespace npu::settings {
namespace {

std::string trimmed(std::string_view value) {
  constexpr std::string_view kBlank = " \t\r\n";
  const size_t first = value.find_first_not_of(kBlank);
  if (first == value.npos) return "";
  return std::string(value.substr(first, value.find_last_not_of(kBlank) - first + 1));
}

std::optional<int64_t> whole_number(const std::string& value) {
  int64_t number = 0;
  const char* end = value.data() + value.size();
  const auto parsed = std::from_chars(value.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return number;
}

std::optional<double> unit_size(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos) return std::nullopt;
  if (rest == "b") return std::pow(1000, power + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024, power + 1);
  return std::nullopt;
}

Error malformed(const char* name, const std::string& value, const std::string& accepted) {
  return framework_error(Code::kValue, name, "='", value, "' is not valid. Set it to ", accepted,
                         ", or unset it.");
}

}  // namespace

std::string lowered(std::string value) {
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return value;
}

std::optional<std::string> text(const char* name) {
  const char* raw = std::getenv(name);
  std::string value = trimmed(raw == nullptr ? "" : raw);
  if (value.empty()) return std::nullopt;
  return value;
}

std::optional<int64_t> integer(const char* name, int64_t lowest, int64_t highest) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  const auto number = whole_number(*value);
  if (!number || *number < lowest || *number > highest) {
    throw malformed(name, *value, concat("a whole number from ", lowest, " to ", highest));
  }
  return number;
}

std::optional<double> seconds(const char* name) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  double number = -1;
  const char* end = value->data() + value->size();
  if (std::from_chars(value->data(), end, number).ptr != end || !(number >= 0 && number <= 1e9)) {
    throw malformed(name, *value, "a number of seconds, such as 30");
  }
  return number;
}

std::optional<bool> flag(const char* name) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  const std::string word = lowered(*value);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  throw malformed(name, *value, "0 or 1");
}

std::optional<uint64_t> bytes(const char* name, uint64_t lowest, uint64_t highest) {
  const auto value = text(name);
  if (!value) return std::nullopt;
  double number = 0;
  const char* end = value->data() + value->size();
  const auto parsed = std::from_chars(value->data(), end, number, std::chars_format::fixed);
  const auto unit = unit_size(lowered(trimmed({parsed.ptr, end})));
  const double size = parsed.ec == std::errc() && unit ? number * *unit : -1;
  if (!(size >= static_cast<double>(lowest) && size <= static_cast<double>(highest))) {
    throw malformed(
        name, *value,
        concat("a size from ", lowest >> 20, "MiB to ", highest >> 30, "GiB, such as 512MiB"));
  }
  return static_cast<uint64_t>(size);
}

VisibleDevices visible_devices(int installed) {
  constexpr const char* kName = "ASCEND_RT_VISIBLE_DEVICES";
  VisibleDevices visible;
  std::vector<int>& ids = visible.physical_ids;
  if (std::getenv(kName) == nullptr) {
    ids.resize(installed);
    std::iota(ids.begin(), ids.end(), 0);
    return visible;
  }
  // Here an empty value is not the same as none: it hides every device.
  const std::string list = text(kName).value_or("");
  const std::string setting = concat(kName, "='", list, "'");
  if (list.empty()) visible.problem = setting + " hides every device.";
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto id = whole_number(trimmed(entry));
    if (!id || *id < 0 || *id >= installed) {
      visible.problem = concat(setting, " ends at '", trimmed(entry),
                               "', which is not a device id from 0 to ", installed - 1, ".");
      break;
    }
    if (!ids.empty() && *id <= ids.back()) {
      return {{}, setting + " hides every device, because its ids do not ascend."};
    }
    ids.push_back(static_cast<int>(*id));
  }
  // CANN takes only ascending ids, so transfer_to_npu passes CUDA_VISIBLE_DEVICES' order apart.
  std::istringstream order(text("TORCH_NPU_DEVICE_ORDER").value_or(""));
  auto next = ids.begin();
  for (std::string entry; std::getline(order, entry, ',');) {
    const auto found = std::find(next, ids.end(), whole_number(trimmed(entry)).value_or(-1));
    if (found != ids.end()) std::rotate(next++, found, found + 1);
  }
  return visible;
}

}  // namespace npu::settings
