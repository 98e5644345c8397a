// Our declarations of HCCL. Counts and offsets are in elements.
#pragma once

#include <mutex>

#include "driver/cann/abi/acl.h"

namespace npu::cann {

inline constexpr int kHcclTryAgain = 20;
inline constexpr int32_t kDeterministicSetting = 0;

// HCCL has a setting if its number is below the library's capability.
enum class Capability : uint32_t {
  kAny = 0,
  kName = 2,
  kExpansion = 3,
  kWorldRank = 5,
  kJobId = 6,
  kTimeout = 8,
  kAlgorithm = 9,
  kRetry = 10,
  kBufferName = 11
};

// HcclCommDestroy changes HCCL's list of communicators, and both a device's abort and HcclSetConfig
// walk that list without its lock.
inline std::timed_mutex& communicator_list_mutex() {
  static auto& mutex = *new std::timed_mutex;
  return mutex;
}

enum class HcclType : int32_t {
  kInt8,
  kInt16,
  kInt32,
  kFloat16,
  kFloat32,
  kInt64,
  kUInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kFloat64,
  kBFloat16
};
enum class HcclOp : int32_t { kSum, kProduct, kMax, kMin };

struct RootInfo {
  char bytes[4108];
};

// Version 10.
struct HcclConfig {
  static constexpr uint32_t kUnset = 0xffffffff;

  size_t size = sizeof(HcclConfig);
  uint32_t magic = 0xf0f0f0f0;
  uint32_t version = 10;
  uint64_t zero = 0;
  uint32_t buffer_megabytes = kUnset;
  uint32_t deterministic = kUnset;
  char name[128] = {};
  char user_text[128] = {};
  uint32_t expansion_mode = 0;
  uint32_t traffic_class = kUnset;
  uint32_t service_level = kUnset;
  uint32_t world_rank = 0;
  uint64_t job_id = 0;
  uint8_t zero_copy = 0;
  uint32_t execution_seconds = kUnset;
  char algorithm[1600] = {};
  char retry_switch[50] = {};
  char retry_parameters[128] = {};
  char buffer_name[128] = {};
  uint32_t qos = kUnset;
  uint64_t window_gigabytes = 16;
};
static_assert(sizeof(HcclConfig) == 2240 && offsetof(HcclConfig, name) == 32 &&
              offsetof(HcclConfig, expansion_mode) == 288 && offsetof(HcclConfig, job_id) == 304 &&
              offsetof(HcclConfig, execution_seconds) == 316 &&
              offsetof(HcclConfig, retry_switch) == 1920 &&
              offsetof(HcclConfig, buffer_name) == 2098 && offsetof(HcclConfig, qos) == 2228);

#define NPU_HCCL(name, ...) NPU_CANN_FUNCTION(kCollectives, name, int32_t(__VA_ARGS__))
// These end in a communicator and a stream.
#define NPU_HCCL_DATA(name, ...) NPU_HCCL(name, __VA_ARGS__, Handle, Handle)

NPU_CANN_FUNCTION(kCollectives, HcclGetErrorString, const char*(int32_t));
NPU_CANN_FUNCTION(kCollectives, HcclGetCommConfigCapability, uint32_t());
NPU_HCCL(HcclSetConfig, int32_t setting, int32_t value);
NPU_HCCL(HcclGetRootInfo, RootInfo*);
NPU_HCCL(HcclCommInitRootInfoConfig, uint32_t size, const RootInfo*, uint32_t rank,
         const HcclConfig*, Handle*);
NPU_HCCL(HcclCommInitClusterInfoConfig, const char* table, uint32_t rank, HcclConfig*, Handle*);
NPU_HCCL(HcclCreateSubCommConfig, Handle* world, uint32_t size, uint32_t* ranks, uint64_t id,
         uint32_t rank, HcclConfig*, Handle*);
NPU_HCCL(HcclGetCommAsyncError, Handle, int32_t* result);
NPU_HCCL(HcclCommDestroy, Handle);

NPU_HCCL_DATA(HcclAllReduce, void* from, void* to, uint64_t count, HcclType, HcclOp);
NPU_HCCL_DATA(HcclReduce, void* from, void* to, uint64_t count, HcclType, HcclOp, uint32_t root);
NPU_HCCL_DATA(HcclReduceScatter, void* from, void* to, uint64_t count, HcclType, HcclOp);
NPU_HCCL_DATA(HcclBroadcast, void* data, uint64_t count, HcclType, uint32_t root);
NPU_HCCL_DATA(HcclAllGather, void* from, void* to, uint64_t count, HcclType);
NPU_HCCL_DATA(HcclScatter, void* from, void* to, uint64_t count, HcclType, uint32_t root);
NPU_HCCL_DATA(HcclAlltoAll, const void* from, uint64_t count, HcclType, const void* to,
              uint64_t count_to, HcclType);
NPU_HCCL_DATA(HcclAlltoAllV, const void* from, const uint64_t* counts, const uint64_t* offsets,
              HcclType, const void* to, const uint64_t* counts_to, const uint64_t* offsets_to,
              HcclType);
NPU_HCCL_DATA(HcclSend, void* data, uint64_t count, HcclType, uint32_t peer);
NPU_HCCL_DATA(HcclRecv, void* data, uint64_t count, HcclType, uint32_t peer);

#undef NPU_HCCL_DATA
#undef NPU_HCCL

}  // namespace npu::cann
