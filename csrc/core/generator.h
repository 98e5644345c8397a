// Random state as on a card: a seed and an offset, from which each operator derives its numbers.
#pragma once

#include <ATen/core/Generator.h>

#include "core/device.h"

namespace npu {

at::Generator create_generator(DeviceIndex index);
// Touches no device, so a program can be seeded before it forks.
const at::Generator& default_generator(DeviceIndex index);

struct RandomPosition {
  uint64_t seed;
  uint64_t offset;
};

// Takes the position for one operator from a generator, or from the device's default one.
RandomPosition draw_position(const std::optional<at::Generator>& generator, DeviceIndex index);
// What that would return, without taking it.
RandomPosition next_position(const std::optional<at::Generator>& generator, DeviceIndex index);

}  // namespace npu
