// Hands the device to PyTorch. Each is called once, after set_driver().
#pragma once

namespace npu {

void register_guard();
void register_hooks();

}  // namespace npu
