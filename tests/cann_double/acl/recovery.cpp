// Abort and repair.
#include "core/device.h"

namespace fake {
namespace {

struct UceInfo {
  void* address;
  size_t size;
  char unused[112];
};

struct ErrorInfo {
  uint8_t needs_repair;
  uint8_t has_detail;
  int type;
  size_t count;
  UceInfo ranges[20];
};
static_assert(sizeof(ErrorInfo) == 2576);

void clear_fault(Device& device) {
  device.fault = 0;
  for (auto& stream : device.streams) stream->context->failure = {};
}

Device& device_to_repair(int id) {
  Device& device = device_at(id);
  REQUIRE(device.aborted, kParameter, "repair comes after aclrtDeviceTaskAbort");
  note(format("device=%d", id));
  return device;
}

int error_type(int code) {
  if (code == 0) return 0;
  if (is_memory_fault(code)) return 1;
  if (code == 507015 || code == 507016 || code == 507035 || code == 507036) return 3;
  return code == 507056 ? 4 : code == 507914 ? 5 : 0xffff;
}

}  // namespace

API aclrtDeviceTaskAbort(int id, u32 milliseconds) {
  return serve(__func__, [&] {
    Device& device = device_at(id);
    REQUIRE(!machine().is_first_generation, kUnsupported, "this product has no abort");
    REQUIRE(milliseconds <= 36 * 60'000, kParameter, "the limit is at most 36 minutes");
    note(format("device=%d timeout=%u", id, milliseconds));
    ++device.aborts;
    if (!abort_streams(Streams(device.streams), kDeviceAborted, after(milliseconds / 1e3))) {
      fail(kStreamTimeout, "a callback is still running");
    }
    device.aborted = true;
    if (!is_memory_fault(device.fault)) clear_fault(device);
  });
}

API aclrtStreamAbort(Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(!machine().is_first_generation, kUnsupported, "this product has no abort");
    note(format("device=%d", stream->context->device));
    abort_streams({stream}, kStreamAborted);
  });
}

API aclrtGetMemUceInfo(int id, UceInfo* ranges, size_t capacity, size_t* count) {
  return serve(__func__, [&] {
    Device& device = device_at(id);
    REQUIRE(ranges && capacity, kParameter, "there is no room for a range");
    DEREF(count) = device.fault == kUce;
    if (*count) *ranges = {device.fault_address, device.fault_size, {}};
    note(format("device=%d count=%zu", id, *count));
  });
}

API aclrtMemUceRepair(int id, const UceInfo* ranges, size_t count) {
  return serve(__func__, [&] {
    Device& device = device_to_repair(id);
    REQUIRE(device.fault == kUce && count == 1 && DEREF(ranges).address == device.fault_address &&
                ranges->size == device.fault_size,
            kParameter, "the ranges are not those that aclrtGetMemUceInfo gave");
    clear_fault(device);
  });
}

API aclrtGetErrorVerbose(int id, ErrorInfo* info) {
  return serve(__func__, [&] {
    Device& device = device_at(id);
    REQUIRE(!device.aborted, kParameter, "the error is read before aclrtDeviceTaskAbort");
    DEREF(info) = {};
    info->type = error_type(device.fault);
    info->needs_repair = is_memory_fault(device.fault);
    if (device.fault == kUce) {
      info->count = info->has_detail = 1;
      info->ranges[0] = {device.fault_address, device.fault_size, {}};
    }
    note(format("device=%d type=%d", id, info->type));
  });
}

API aclrtRepairError(int id, const ErrorInfo* info) {
  return serve(__func__, [&] {
    Device& device = device_to_repair(id);
    int type = DEREF(info).type;
    REQUIRE(!device.fault || type == error_type(device.fault), kParameter,
            "the error is not the one that aclrtGetErrorVerbose gave");
    clear_fault(device);
  });
}

}  // namespace fake
