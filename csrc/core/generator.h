// The device's random generators.
#pragma once

#include <ATen/core/Generator.h>

#include "core/runtime/device.h"
#include "core/runtime/random_position.h"

namespace npu {

at::Generator create_generator(DeviceIndex index);
// Touches no device, so a program can be seeded before it forks.
const at::Generator& default_generator(DeviceIndex index);

// Takes the position for one operator from a generator, or from the device's default one.
RandomPosition draw_position(const std::optional<at::Generator>& generator, DeviceIndex index);
// What that would return, without taking it.
RandomPosition next_position(const std::optional<at::Generator>& generator, DeviceIndex index);

}  // namespace npu
