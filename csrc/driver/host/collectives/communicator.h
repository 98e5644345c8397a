#pragma once

#include "driver/api/communicator.h"

namespace npu::host {

std::unique_ptr<driver::Communicator> create_communicator(const driver::GroupSpec& spec);

}  // namespace npu::host
