// Initialisation, versions, devices, contexts, attributes and error text.
#include "core/device.h"

#include <unistd.h>

#include <cstring>
#include <utility>

#include "core/files.h"

namespace fake {
namespace {

bool finalized = false;

int visible_devices() {
  if (initialised()) return machine().device_count;
  int present = static_cast<int>(number_setting("CANN_DOUBLE_DEVICES", 8));
  const char* list = getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (!list) return present;
  int count = 0;
  for (long previous = -1; isdigit(*list); ++list) {
    long id = strtol(list, const_cast<char**>(&list), 10);
    if (id >= present) break;
    if (id <= previous) return 0;
    previous = id;
    ++count;
    if (*list != ',') break;
  }
  return count;
}

std::string soc_name() {
  return setting("CANN_DOUBLE_SOC", "Ascend910B1");
}

std::string version_of(const char* package) {
  REQUIRE(package, kParameter, "the package name is null");
  if (!strstr(" " CANN_DOUBLE_PACKAGES " driver firmware ", format(" %s ", package).c_str())) {
    fail(100000, "there is no package '%s'", package);
  }
  return setting("CANN_DOUBLE_VERSION", CANN_DOUBLE_RELEASE);
}

void close_context(std::shared_ptr<Context> context) {
  for (auto& stream : streams_of(*context)) {
    wait([&] { return stream->queue.empty() || context->failure.code; });
    stream->close();
  }
  context->default_stream = nullptr;
  retire(context->handle);
  if (self().context == context->handle) self().context = nullptr;
}

void reset_device(int id) {
  Device& device = device_at(id);
  while (!device.streams.empty()) close_context(device.streams.front()->context);
  free_device_memory(id);
  device.default_context = nullptr;
  device.references = device.fault = 0;
  device.peers.clear();
}

void finalize() {
  REQUIRE(!finalized, kRepeatFinalize, "aclFinalize was called already");
  require_initialised();
  note();
  for (int id = 0; id < machine().device_count; ++id) {
    abort_streams(Streams(device_at(id).streams),
                  kDeviceAborted);  // Unlike a reset, it does not wait.
    reset_device(id);
  }
  set_initialised(false);
  finalized = true;
  check_leaks();
}

void synchronize_device(int milliseconds) {
  Deadline deadline = after_timeout(milliseconds);
  auto context = current_context();
  Device& device = device_at(context->device);
  u64 aborts = device.aborts;
  for (auto& stream : streams_of(*context)) {
    stream->synchronize(deadline);
    if (device.aborts != aborts) fail(kDeviceAborted, "the work was aborted");
  }
  note("blocks=1");
}

// Asking is how a caller finds out, so having none is no refusal.
std::shared_ptr<Context> context_if_any() {
  if (!lookup(self().context) && machine().default_device < 0) {
    fail(kNoContext, "this thread has set no device or context");
  }
  return current_context();
}

i64 attribute(u32 device, int which) {
  device_at(device);
  switch (which) {
    case 1:
      return 6;
    case 101:
    case 102:
      return 24;
    case 201:
      return 48;
    case 301:
      return machine().memory;
    case 302:
      return 192 << 20;
    default:
      refuse(kParameter, "there is no such attribute");
  }
}

void set_option(bool& is_deterministic, int option, i64 value) {
  if (option == 2 && value == 0) return;  // Strong consistency, which stays off.
  REQUIRE(option == 0 && (value == 0 || value == 1), kParameter, "option %d cannot be %ld", option,
          value);
  note(format("option=%d value=%ld", option, value));
  is_deterministic = value;
}

}  // namespace

API aclInit(const char* config_path) {
  return serve(__func__, [&] {
    read_injections();
    if (initialised()) fail(kRepeatInit, "aclInit was called already");
    auto config = config_path && *config_path ? read_json(config_path, 100000) : "";
    auto defaults = json_numbers(config, "default_device");
    auto soc = soc_name();
    Machine& state = machine();
    state.device_count = visible_devices();
    while (std::ssize(state.devices) < state.device_count) state.devices.emplace_back();
    state.default_device = defaults.empty() ? -1 : defaults[0];
    state.memory = static_cast<u64>(number_setting("CANN_DOUBLE_MEMORY", 0x1p36));
    state.latency_seconds = number_setting("CANN_DOUBLE_LATENCY", 0.001);
    state.is_950 = soc.starts_with("Ascend950");
    state.is_a3 = soc.starts_with("Ascend910_93");
    state.is_first_generation = soc == "Ascend910A" || soc == "Ascend910B";
    state.has_process_options = atoi(version_of("opbase").c_str()) >= 9;
    state.dumps_from_init = config.find("\"dump\"") != config.npos;
    set_initialised(true);
    finalized = false;
    note();
  });
}

API aclFinalize() {
  return serve(__func__, [] { finalize(); });
}

API aclFinalizeReference(u64* remaining) {
  return serve(__func__, [&] {
    finalize();
    if (remaining) *remaining = 0;
  });
}

API aclsysGetVersionStr(const char* package, char* text) {
  return serve(__func__, [&] { snprintf(&DEREF(text), 128, "%s", version_of(package).c_str()); });
}

API aclsysGetVersionNum(const char* package, int* number) {
  return serve(__func__, [&] {
    int major = 0, minor = 0, patch = 0;
    sscanf(version_of(package).c_str(), "%d.%d.%d", &major, &minor, &patch);
    DEREF(number) = major * 10'000'000 + minor * 100'000 + patch * 1000;
  });
}

API aclsysGetCANNVersion(int package, char* out) {
  return serve(__func__, [&] {
    REQUIRE(package >= 0 && package <= 7, kParameter, "there is no package %d", package);
    memset(&DEREF(out), 0, 512);
    snprintf(out, 128, "%s", version_of("runtime").c_str());
  });
}

API aclrtGetVersion(int* major, int* minor, int* patch) {
  return serve(__func__, [&] {
    DEREF(major) = 1;
    DEREF(minor) = 17;
    DEREF(patch) = 0;
  });
}

extern "C" const char* aclrtGetSocName() {
  thread_local std::string name;
  return serve(__func__, [&] { name = soc_name(); }) ? nullptr : name.c_str();
}

API aclrtGetDeviceCount(u32* count) {
  return serve(__func__, [&] {
    DEREF(count) = visible_devices();
    if (!*count) fail(kNoDevice, "no device is visible");
  });
}

API aclrtSetDevice(int id) {
  return serve(__func__, [&] {
    set_device(id);
    note(format("device=%d", id));
  });
}

API aclrtGetDevice(int* id) {
  return serve(__func__, [&] { DEREF(id) = context_if_any()->device; });
}

API aclrtResetDevice(int id) {
  return serve(__func__, [&] {
    REQUIRE(device_at(id).references, kNoContext, "device %d is not set", id);
    if (--device_at(id).references == 0) reset_device(id);
  });
}

API aclrtResetDeviceForce(int id) {
  return serve(__func__, [&] { reset_device(id); });
}

API aclrtSynchronizeDevice() {
  return serve(__func__, [&] { synchronize_device(-1); });
}

API aclrtSynchronizeDeviceWithTimeout(int milliseconds) {
  return serve(__func__, [&] { synchronize_device(milliseconds); });
}

API aclrtGetCurrentContext(Handle* context) {
  return serve(__func__, [&] { DEREF(context) = context_if_any()->handle; });
}

API aclrtSetCurrentContext(Handle context) {
  return serve(__func__, [&] { self().context = find<Context>(context)->handle; });
}

API aclrtCreateContext(Handle* context, int device) {
  return serve(__func__, [&] { self().context = DEREF(context) = create_context(device)->handle; });
}

API aclrtDestroyContext(Handle handle) {
  return serve(__func__, [&] {
    auto context = find<Context>(handle);
    REQUIRE(context != device_at(context->device).default_context, kParameter,
            "a default context cannot be destroyed");
    close_context(context);
  });
}

API aclrtDeviceCanAccessPeer(int* can, int device, int peer) {
  return serve(__func__, [&] { DEREF(can) = &device_at(device) != &device_at(peer); });
}

API aclrtDeviceEnablePeerAccess(int peer, u32 flags) {
  return serve(__func__, [&] {
    Device& device = device_at(current_context()->device);
    REQUIRE(flags == 0, kParameter, "the reserved flags are not 0");
    REQUIRE(&device != &device_at(peer), kParameter, "a device is not its own peer");
    device.peers.insert(peer);
  });
}

API aclrtDeviceDisablePeerAccess(int peer) {
  return serve(__func__, [&] {
    REQUIRE(device_at(current_context()->device).peers.erase(peer), kParameter,
            "access to device %d is not enabled", peer);
  });
}

API aclrtDeviceGetBareTgid(int* pid) {
  return serve(__func__, [&] { DEREF(pid) = getpid(); });
}

API aclrtGetDeviceInfo(u32 device, int which, i64* value) {
  return serve(__func__, [&] { DEREF(value) = attribute(device, which); });
}

API aclGetDeviceCapability(u32 device, int which, i64* value) {
  return serve(__func__, [&] {
    DEREF(value) = attribute(device, which == 0 ? 101 : which == 1 ? 201 : which == 2 ? 302 : -1);
  });
}

API aclrtCtxSetSysParamOpt(int option, i64 value) {
  return serve(__func__, [&] { set_option(current_context()->is_deterministic, option, value); });
}

API aclrtSetSysParamOpt(int option, i64 value) {
  return serve(__func__, [&] { set_option(machine().is_deterministic, option, value); });
}

API aclrtGetSysParamOpt(int option, i64* value) {
  return serve(__func__, [&] { DEREF(value) = option == 0 && machine().is_deterministic; });
}

extern "C" const char* aclGetRecentErrMsg() {
  thread_local std::string text;
  text = std::exchange(self().last_text, "");
  return text.empty() ? nullptr : text.c_str();
}

API aclrtPeekAtLastError(int level) {
  return level == 0 ? self().last_code : kParameter;
}

API aclrtGetLastError(int level) {
  return level == 0 ? std::exchange(self().last_code, 0) : kParameter;
}

}  // namespace fake
