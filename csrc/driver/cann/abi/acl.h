// Our declarations of CANN's runtime. Its enums are 4-byte integers, and its handles are pointers.
// tests/vendor/headers.cpp holds them against the vendor's own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "driver/cann/abi/library.h"

namespace npu::cann {

using Handle = void*;

inline constexpr int kNotInitialised = 100001, kAlreadyInitialised = 100002;
inline constexpr int kForceStopped = 107022, kStreamAborted = 107023;
inline constexpr int kStreamWaitExpired = 507046, kEventWaitExpired = 507047;

inline constexpr int32_t kHugePagesFirst = 0, kHbm = 1, kMinimumGranularity = 0;
inline constexpr int32_t kCopyHostToDevice = 1, kCopyDeviceToHost = 2, kCopyDeviceToDevice = 3;
inline constexpr uint32_t kFastLaunch = 1, kFastSync = 2;
inline constexpr uint64_t kStopOnFailure = 1;
// What lets an event be waited for, queried, timed and shared.
inline constexpr uint32_t kEventSync = 1, kEventProgress = 2, kEventTimeline = 8, kEventIpc = 0x40;
inline constexpr uint32_t kUntilEqual = 1;
inline constexpr int32_t kRelaxedCapture = 2;
inline constexpr int32_t kSaturation = 0, kDeterministicKernels = 0;
inline constexpr int32_t kPlainFormat = 2, kNclFormat = 47, kNchwFormat = 0, kNcdhwFormat = 30;

// For aclrtGetDeviceInfo, and for the older aclGetDeviceCapability.
struct DeviceAttribute {
  int32_t info, capability;
};
inline constexpr DeviceAttribute kCubeCoreCount{102, 0}, kVectorCoreCount{201, 1}, kL2Bytes{302, 2};

constexpr bool is_out_of_memory(int code) {
  return code == 207001 || code == 207018 || code == 200000;
}

// Whether the code is about earlier work, and not about the call that returned it.
constexpr bool is_task_error(int code) {
  const bool is_host_wait = code == kStreamWaitExpired || code == kEventWaitExpired;
  return (code >= 507010 && code <= 507057 && !is_host_wait) || code == 507904 || code == 507914 ||
         code == 107019 || code == 107020 || code == kForceStopped || code == kStreamAborted ||
         code == 107035;
}

// Of those, the ones that no peer can cause: this card's cores, memory, links and heartbeat.
constexpr bool is_local_fault(int code) {
  return (code >= 507053 && code <= 507056) || (code >= 507042 && code <= 507045) ||
         code == 507010 || code == 507015 || code == 507016 || code == 507035 || code == 507036 ||
         code == 507914;
}

struct PhysicalMemory {
  int32_t handle_type = 0;
  int32_t allocation_type = 0;
  int32_t attribute = 4;  // Huge pages of HBM.
  uint32_t device = 0;
  int32_t location_type = 1;  // A device.
  uint64_t reserved = 0;
};
static_assert(sizeof(PhysicalMemory) == 32 && offsetof(PhysicalMemory, device) == 12 &&
              offsetof(PhysicalMemory, reserved) == 24);

struct UceInfo {
  void* address;
  size_t length;
  size_t reserved[14];
};
static_assert(sizeof(UceInfo) == 128);

struct ErrorInfo {
  uint8_t needs_repair;
  uint8_t has_detail;
  int32_t type;
  size_t count;  // Of `memory`, if the type is 1.
  UceInfo memory[20];
};
static_assert(sizeof(ErrorInfo) == 2576 && offsetof(ErrorInfo, type) == 4 &&
              offsetof(ErrorInfo, memory) == 16);

struct SharedEventHandle {
  char bytes[64];
};

struct PackageVersion {
  char text[128];
  char parts[384];
};
static_assert(sizeof(PackageVersion) == 512);

struct CoreTest {
  int32_t mode = 0;  // Online.
  void* workspace;
  uint64_t bytes;
  char reserved[64] = {};
};
static_assert(sizeof(CoreTest) == 88 && offsetof(CoreTest, workspace) == 8);

struct LinkTest {
  void* workspace;
  uint64_t bytes;
  char reserved[64] = {};
};
static_assert(sizeof(LinkTest) == 80);

#define NPU_ACL(name, ...) NPU_CANN_FUNCTION(kRuntime, name, int32_t(__VA_ARGS__))

NPU_CANN_FUNCTION(kRuntime, aclGetRecentErrMsg, const char*());
NPU_CANN_FUNCTION(kRuntime, aclrtGetSocName, const char*());
NPU_ACL(aclInit, const char* config);
NPU_ACL(aclFinalize, );
NPU_ACL(aclsysGetVersionStr, const char* package, char* text);
NPU_ACL(aclsysGetCANNVersion, int32_t package, PackageVersion*);

NPU_ACL(aclrtGetDeviceCount, uint32_t*);
NPU_ACL(aclrtSetDevice, int32_t);
NPU_ACL(aclrtResetDevice, int32_t);
NPU_ACL(aclrtGetCurrentContext, Handle*);
NPU_ACL(aclrtSetCurrentContext, Handle);
NPU_ACL(aclrtGetDeviceInfo, uint32_t device, int32_t attribute, int64_t*);
NPU_ACL(aclGetDeviceCapability, uint32_t device, int32_t attribute, int64_t*);
NPU_ACL(aclrtDeviceCanAccessPeer, int32_t* can, int32_t device, int32_t peer);
NPU_ACL(aclrtDeviceEnablePeerAccess, int32_t peer, uint32_t zero);

NPU_ACL(aclrtMallocAlign32, void**, size_t, int32_t policy);
NPU_ACL(aclrtFree, void*);
NPU_ACL(aclrtGetMemInfo, int32_t kind, size_t* free, size_t* total);
NPU_ACL(aclrtMallocHost, void**, size_t);
NPU_ACL(aclrtFreeHost, void*);
constexpr uint32_t kRegisterMapped = 0x2, kRegisterPinned = 0x10000000;
NPU_ACL(aclrtHostRegisterV2, void*, uint64_t bytes, uint32_t flags);
NPU_ACL(aclrtHostUnregister, void*);
NPU_ACL(aclrtMemcpy, void* to, size_t room, const void* from, size_t bytes, int32_t kind);
NPU_ACL(aclrtMemcpyAsync, void* to, size_t room, const void* from, size_t bytes, int32_t kind,
        Handle stream);
NPU_ACL(aclrtReserveMemAddress, void**, size_t, size_t zero, void* hint, uint64_t flags);
NPU_ACL(aclrtReleaseMemAddress, void*);
NPU_ACL(aclrtMallocPhysical, Handle*, size_t, const PhysicalMemory*, uint64_t zero);
NPU_ACL(aclrtFreePhysical, Handle);
NPU_ACL(aclrtMapMem, void*, size_t, size_t offset, Handle, uint64_t zero);
NPU_ACL(aclrtUnmapMem, void*);
NPU_ACL(aclrtMemGetAllocationGranularity, PhysicalMemory*, int32_t option, size_t*);

NPU_ACL(aclrtDeviceGetStreamPriorityRange, int32_t* least, int32_t* greatest);
NPU_ACL(aclrtCreateStreamWithConfig, Handle*, uint32_t priority, uint32_t flags);
NPU_ACL(aclrtDestroyStreamForce, Handle);
NPU_ACL(aclrtSetStreamFailureMode, Handle, uint64_t mode);
NPU_ACL(aclrtStreamQuery, Handle, int32_t* is_pending);
NPU_ACL(aclrtSynchronizeStreamWithTimeout, Handle, int32_t milliseconds);
NPU_ACL(aclrtStreamWaitEvent, Handle stream, Handle event);
NPU_ACL(aclrtCreateEventExWithFlag, Handle*, uint32_t flags);
NPU_ACL(aclrtDestroyEvent, Handle);
NPU_ACL(aclrtRecordEvent, Handle event, Handle stream);
NPU_ACL(aclrtQueryEventStatus, Handle, int32_t* is_done);
NPU_ACL(aclrtSynchronizeEventWithTimeout, Handle, int32_t milliseconds);
NPU_ACL(aclrtEventElapsedTime, float* milliseconds, Handle start, Handle end);
NPU_ACL(aclrtValueWrite, void*, uint64_t, uint32_t zero, Handle stream);
NPU_ACL(aclrtValueWait, void*, uint64_t, uint32_t until, Handle stream);

NPU_ACL(aclmdlRICaptureBegin, Handle stream, int32_t mode);
NPU_ACL(aclmdlRICaptureEnd, Handle stream, Handle* model);
NPU_ACL(aclmdlRIExecuteAsync, Handle model, Handle stream);
NPU_ACL(aclmdlRIDestroy, Handle model);

NPU_ACL(aclrtIpcMemGetExportKey, void*, size_t bytes, char* key, size_t room, uint64_t flags);
NPU_ACL(aclrtIpcMemImportByKey, void**, const char* key, uint64_t flags);
NPU_ACL(aclrtIpcMemClose, const char* key);
NPU_ACL(aclrtIpcGetEventHandle, Handle, SharedEventHandle*);
NPU_ACL(aclrtIpcOpenEventHandle, SharedEventHandle, Handle*);

NPU_ACL(aclrtSetSysParamOpt, int32_t option, int64_t value);
NPU_ACL(aclrtCtxSetSysParamOpt, int32_t option, int64_t value);
NPU_ACL(aclrtSetOpExecuteTimeOut, uint32_t seconds);
NPU_ACL(aclrtSetOpExecuteTimeOutV2, uint64_t microseconds, uint64_t* actual);
NPU_ACL(aclmdlInitDump, );
NPU_ACL(aclmdlSetDump, const char* config);
NPU_ACL(aclmdlFinalizeDump, );
NPU_ACL(aclrtSetDeviceSatMode, int32_t mode);
NPU_ACL(aclrtSetStreamOverflowSwitch, Handle, uint32_t is_on);
NPU_ACL(aclrtGetOverflowStatus, void* device_memory, size_t, Handle stream);
NPU_ACL(aclrtResetOverflowStatus, Handle stream);

NPU_ACL(aclrtDeviceTaskAbort, int32_t device, uint32_t milliseconds);
NPU_ACL(aclrtStreamAbort, Handle);
NPU_ACL(aclrtGetMemUceInfo, int32_t device, UceInfo*, size_t room, size_t* count);
NPU_ACL(aclrtMemUceRepair, int32_t device, UceInfo*, size_t count);
NPU_ACL(aclrtGetErrorVerbose, int32_t device, ErrorInfo*);
NPU_ACL(aclrtRepairError, int32_t device, const ErrorInfo*);

NPU_CANN_FUNCTION(kStressTests, AmlAicoreDetectOnline, int32_t(int32_t device, const CoreTest*));
NPU_CANN_FUNCTION(kStressTests, AmlP2PDetectOnline,
                  int32_t(int32_t device, Handle communicator, const LinkTest*));
NPU_CANN_FUNCTION(kOperators, StressDetect, int32_t(int32_t device, void* workspace, size_t));

#undef NPU_ACL

}  // namespace npu::cann
