#include "driver/cann/installation.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "driver/cann/acl.h"
#include "driver/settings.h"

namespace npu::cann {
namespace {

constexpr int kOldestRelease = 8;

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

int count_device_nodes(const std::filesystem::path& folder) {
  int cards = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const bool is_card = name.starts_with("davinci") &&
                         std::isdigit(static_cast<uint8_t>(name[std::strlen("davinci")]));
    if (!is_card && name != "davinci_manager" && name != "devmm_svm" && name != "hisi_hdc")
      continue;
    cards += is_card;
    if (access(entry.path().c_str(), R_OK | W_OK) == 0) continue;
    throw framework_error(Code::kPermission, "The device node ", entry.path().string(),
                          " cannot be opened: ", std::strerror(errno),
                          ". Join the group that owns it, or pass it into the container.");
  }
  return cards;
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
  const int nodes = count_device_nodes(device_nodes);
  check_runtime();
  // Counting the nodes leaves the card's driver alone, so that a fork stays safe.
  if (nodes > 0) {
    const auto visible = settings::visible_devices(nodes);
    return {static_cast<int>(visible.physical_ids.size()), visible.problem};
  }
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
}

}  // namespace npu::cann
