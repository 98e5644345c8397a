// The process's driver and devices. Devices open on first use and stay open until the process ends.
#pragma once

#include <c10/core/Device.h>

#include "driver/api/driver.h"

namespace npu {

using c10::DeviceIndex;

inline constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;
inline constexpr DeviceIndex kMaxDevices = 64;

// Once, before anything else. `notice`, if any, goes to stderr when local rank 0 opens a device.
// `operators` registers those that only a tensor on the device can reach, which would slow the
// import. It must not use a device.
void set_driver(std::unique_ptr<driver::Driver> chosen, std::string notice,
                void (*operators)() = nullptr);
// Calls that function, once. initialize() does it too, but fake tensors never get there.
void register_operators();
driver::Driver& chosen_driver();
// For calls that take hold of something that a forked child cannot inherit.
driver::Driver& claim_driver();
// Whether this process was forked from one that had called claim_driver(). Destructors then leave
// the driver alone. They must do so after finalize() too, so it is then true as well.
bool in_bad_fork();
void check_not_forked();

// Reads the settings anew until initialize() has been called.
driver::Inventory inventory();
// Fixes the number of devices and the switches, and throws if there are none. Opens nothing.
void initialize();
bool is_initialized();
// As the process exits: after its groups have closed, and before any static destructor.
void finalize();
// The driver's, once initialize() has started them.
driver::OperatorControls& operator_controls();

// Turns -1 into the current device, and refuses an index out of range.
DeviceIndex checked_index(int64_t index);
driver::Device& open_device(DeviceIndex index);
bool is_open(DeviceIndex index);
// Throws the device's asynchronous error, if it has one.
void check_fault(DeviceIndex index);

// Each thread has its own current device, at first 0.
DeviceIndex current_device();
DeviceIndex exchange_device(DeviceIndex checked) noexcept;
// As exchange_device, but not just for the length of a call.
void select_device(int64_t index);
// The program's own choice, which also goes into errors from now on. A forked child is refused.
void set_device(int64_t index);
bool has_selected_device();

}  // namespace npu
