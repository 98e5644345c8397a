#include "driver/cann/hccl/hccl_comm.h"

#include <unistd.h>

#include <thread>

#include "util/os.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

constexpr auto kDestroyTimeout = std::chrono::seconds(10);
// The field has 16 bits in HCCL's kernel, which adds a margin.
constexpr auto kLongestDeadline = std::chrono::seconds(65'000);

using enum Capability;

bool has(Capability capability) {
  return capability == kAny || (HcclGetCommConfigCapability.exists() &&
                                uint32_t(capability) < HcclGetCommConfigCapability.unchecked());
}

}  // namespace

bool is_old_hccl() {
  return !has(kJobId);
}

HcclConfig make_config(const driver::Config& given, driver::Timeout timeout) {
  HcclConfig config;
  // Deadlines are kept above the driver, where they can be changed and know what is awaited.
  if (has(kTimeout) && !settings::text("HCCL_EXEC_TIMEOUT"))
    config.execution_seconds = timeout < kLongestDeadline ? kLongestDeadline.count() : 0;
  if (is_old_hccl()) {
    config.buffer_megabytes = settings::integer("HCCL_BUFFSIZE", 1, INT32_MAX).value_or(200);
    config.deterministic = settings::flag("HCCL_DETERMINISTIC").value_or(false);
  }
  const auto take = [&]<typename Field>(const std::string& key, Field& field,
                                        Capability capability) {
    const auto entry = given.find(key);
    if (entry == given.end()) return;
    if (!has(capability))
      throw dist_error(Code::kNotSupported, "This HCCL is too old for hccl_config['", key, "'].");
    if constexpr (std::is_array_v<Field>) {
      const std::string& text = std::get<std::string>(entry->second);
      if (text.size() >= sizeof(field) && key != "group_name") {
        throw dist_error(Code::kValue, "hccl_config['", key, "'] may have ", sizeof(field) - 1,
                         " bytes at most.");
      }
      text.copy(field, sizeof(field) - 1);
    } else {
      field = static_cast<Field>(std::get<int64_t>(entry->second));
    }
  };
  take("hccl_buffer_size", config.buffer_megabytes, kAny);
  take("qos_traffic_class", config.traffic_class, kAny);
  take("qos_service_level", config.service_level, kAny);
  take("hccl_sdma_qos", config.qos, kAny);
  take("group_name", config.name, kName);
  take("hccl_op_expansion_mode", config.expansion_mode, kExpansion);
  take("hccl_world_rank_id", config.world_rank, kWorldRank);
  take("hccl_job_id", config.job_id, kJobId);
  take("hccl_exec_timeout", config.execution_seconds, kTimeout);
  take("hccl_algo", config.algorithm, kAlgorithm);
  take("hccl_retry_enable", config.retry_switch, kRetry);
  take("hccl_retry_params", config.retry_parameters, kRetry);
  take("hccl_buffer_name", config.buffer_name, kBufferName);
  return config;
}

bool has_no_deadline(const HcclConfig& config) {
  if (config.execution_seconds != HcclConfig::kUnset) return config.execution_seconds == 0;
  const auto variable = settings::text("HCCL_EXEC_TIMEOUT");
  return variable && std::atof(variable->c_str()) == 0;
}

HcclComm::HcclComm(Device& device, const RootInfo& root, int rank, int size,
                   const HcclConfig& config)
    : device_(device) {
  Handle made = nullptr;
  device.bind();
  HcclCommInitRootInfoConfig(size, &root, rank, &config, &made);
  handle_ = made;
}

HcclComm::HcclComm(Device& device, const std::string& rank_table, int rank, HcclConfig config)
    : device_(device) {
  // A copy, since the user's file may be in a form that HCCL refuses.
  std::string path = std::filesystem::temp_directory_path() / "rank-table-XXXXXX.json";
  const Fd file(mkstemps(path.data(), 5), "copy the rank table");
  const std::shared_ptr<void> remove(nullptr, [&](void*) { unlink(path.c_str()); });
  if (write(file.get(), rank_table.data(), rank_table.size()) != std::ssize(rank_table))
    throw system_error("write " + path);
  Handle made = nullptr;
  device.bind();
  HcclCommInitClusterInfoConfig(path.c_str(), rank, &config, &made);
  handle_ = made;
}

HcclComm::HcclComm(std::shared_ptr<HcclComm> world, const std::vector<int>& global_ranks, int rank,
                   uint64_t id, HcclConfig config)
    : device_(world->device_), world_(std::move(world)) {
  std::vector<uint32_t> ranks(global_ranks.begin(), global_ranks.end());
  Handle parent = world_->handle(), made = nullptr;
  device_.bind();
  HcclCreateSubCommConfig(&parent, ranks.size(), ranks.data(), id, rank, &config, &made);
  handle_ = made;
}

HcclComm::~HcclComm() {
  const auto deadline = std::chrono::steady_clock::now() + kDestroyTimeout;
  while (!try_destroy()) {
    if (std::chrono::steady_clock::now() >= deadline) {
      std::fputs("torch_npu: HCCL kept a busy communicator, with its memory and name.\n", stderr);
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

bool HcclComm::try_destroy() {
  if (device_.is_inherited()) return true;
  const std::lock_guard lock(communicator_list_mutex());
  const Handle handle = handle_.exchange(nullptr);
  if (handle == nullptr) return true;
  device_.bind();
  if (HcclCommDestroy.unchecked(handle) != kHcclTryAgain) return true;
  handle_ = handle;
  return false;
}

}  // namespace npu::cann
