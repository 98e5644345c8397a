// Events that several processes record and wait for, through a page of shared memory.
#pragma once

#include "driver/host/runtime/stream.h"

namespace npu::host {

// A stream that waits for a record which can never come sets `fault`.
std::unique_ptr<driver::Event> create_shared_event(driver::Fault& fault);
std::unique_ptr<driver::Event> import_event(const std::string& handle, driver::Fault& fault);

}  // namespace npu::host
