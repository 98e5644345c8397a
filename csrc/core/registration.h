// Hands the device to PyTorch. Each is called once, after set_driver().
#pragma once

namespace npu {

void register_guard();
void register_hooks();
void register_allocator();
void register_pinned_allocator();
void register_graph();

}  // namespace npu
