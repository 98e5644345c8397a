// The `npu` device for C++. Tensors, streams and events are PyTorch's own, with the device type
// PrivateUse1. Errors are thrown as c10::Error or std::runtime_error.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <string>

namespace torch_npu {

// Chooses the driver as `import torch` would, registers the device, and selects one for this
// thread. It may be called again, and under Python too.
void init_npu(c10::DeviceIndex index = 0);
// As in "npu:1".
void init_npu(const std::string& device);
void init_npu(c10::Device device);

// Lets operations under way finish, and closes the hccl groups that are left. A program that
// returns from main() or calls exit() need not call it.
void finalize_npu();

// The rest needs init_npu() or `import torch` first.

// "host" or "cann".
std::string driver_name();
c10::DeviceIndex device_count();

// In these, -1 is this thread's device.
void synchronize(c10::DeviceIndex index = -1);
c10::Stream current_stream(c10::DeviceIndex index = -1);

// On the cann driver, the aclrtStream to launch a kernel on. The device's context is then current
// on this thread. Call it for each launch, since a capture changes it. Throws on the host driver.
void* acl_stream(c10::Stream stream);

}  // namespace torch_npu
