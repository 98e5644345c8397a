#include "driver/cann/runtime/installation.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>

#include "driver/cann/abi/acl.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

constexpr int kOldestRelease = 8;

std::atomic<pid_t> runtime_owner{0};  // The process whose aclInit of ours was the first.
std::atomic<bool> is_runtime_stopped{false};

std::string version_in(const std::filesystem::path& file) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::erase_if(line, [](char letter) {
      return letter == '"' || std::isspace(static_cast<uint8_t>(letter));
    });
    if (line.starts_with("Version=")) return line.substr(std::strlen("Version="));
  }
  return "";
}

std::string runtime_version() {
  PackageVersion version{};
  const bool is_known =
      (aclsysGetVersionStr.exists() &&
       aclsysGetVersionStr.unchecked("runtime", version.text) == 0) ||
      (aclsysGetCANNVersion.exists() && aclsysGetCANNVersion.unchecked(0, &version) == 0);
  return is_known ? version.text : installed_version("CANN");
}

void check_runtime() {
  const std::string version = runtime_version();
  if (const int release = std::atoi(version.c_str()); release > 0 && release < kOldestRelease) {
    throw framework_error(Code::kNotSupported, "The CANN in ", homes().front().string(),
                          " has version ", version, ", which is too old. Install ", kOldestRelease,
                          ".0 or later.");
  }
  // The latest arrivals among those that nothing works without.
  for (const Symbol* needed : std::initializer_list<const Symbol*>{
           &aclInit, &aclrtGetDeviceCount, &aclrtMallocAlign32, &aclrtStreamQuery,
           &aclrtCreateEventExWithFlag, &aclrtSynchronizeStreamWithTimeout,
           &aclrtSynchronizeEventWithTimeout}) {
    needed->address();
  }
}

std::optional<Error> refusal_of(const std::filesystem::path& node) {
  if (access(node.c_str(), R_OK | W_OK) == 0) return std::nullopt;
  return framework_error(Code::kPermission, "The device node ", node.string(),
                         " cannot be opened: ", std::strerror(errno),
                         ". Join the group that owns it, or pass it into the container.");
}

// Whether each card can be opened, in the order of their numbers. A job may have only some of them.
std::vector<bool> check_device_nodes(const std::filesystem::path& folder) {
  std::map<long, std::optional<Error>> cards;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name == "davinci_manager" || name == "devmm_svm" || name == "hisi_hdc") {
      if (const auto refusal = refusal_of(entry.path())) throw *refusal;
    } else if (name.starts_with("davinci")) {
      const char* number = name.c_str() + std::strlen("davinci");
      if (std::isdigit(static_cast<uint8_t>(*number)))
        cards.emplace(std::atol(number), refusal_of(entry.path()));
    }
  }
  std::vector<bool> can_open;
  for (const auto& [number, refusal] : cards) can_open.push_back(!refusal);
  if (!cards.empty() && std::count(can_open.begin(), can_open.end(), true) == 0)
    throw *cards.begin()->second;
  return can_open;
}

}  // namespace

std::string installed_version(const std::string& component) {
  if (component == "DRIVER") return version_in("/usr/local/Ascend/driver/version.info");
  const std::string package = component == "CANN" ? "runtime" : settings::lowered(component);
  for (const auto& home : homes()) {
    const std::string version = version_in(home / "share/info" / package / "version.info");
    if (!version.empty()) return version;
  }
  return "";
}

driver::Inventory take_inventory(const std::filesystem::path& device_nodes) try {
  const std::vector<bool> can_open = check_device_nodes(device_nodes);
  check_runtime();
  // Counting the nodes leaves the card's driver alone, so that a fork stays safe.
  if (!can_open.empty()) {
    const auto visible = settings::visible_devices(static_cast<int>(can_open.size()));
    if (std::ranges::all_of(visible.physical_ids, [&](int id) { return can_open[id]; })) {
      return {static_cast<int>(visible.physical_ids.size()), visible.problem};
    }
  }
  // Only the vendor knows how it numbers the cards when some of them are closed to this process.
  uint32_t count = 0;
  if (aclrtGetDeviceCount.unchecked(&count) == kNotInitialised) start_runtime();
  aclrtGetDeviceCount(&count);
  return {
      static_cast<int>(count),
      count > 0 ? "" : "CANN finds no card. Check /dev/davinci* and ASCEND_RT_VISIBLE_DEVICES."};
} catch (const Error& error) {
  return {0, "The cann driver cannot start. " + error.message()};
}

void start_runtime() {
  const int code = aclInit.unchecked(nullptr);
  if (code != 0 && code != kAlreadyInitialised)
    throw vendor_error(Library::kRuntime, aclInit.name(), code);
  if (code == 0) runtime_owner = getpid();
}

void stop_runtime() {
  if (runtime_owner != getpid() || is_runtime_stopped.exchange(true)) return;
  // The devices are not reset first, since that would wait for work that may never end.
  if (aclFinalize.exists()) aclFinalize.unchecked();
}

bool has_runtime_stopped() {
  return is_runtime_stopped.load();
}

}  // namespace npu::cann
