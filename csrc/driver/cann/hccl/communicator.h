#pragma once

#include "driver/api/communicator.h"

namespace npu::cann {

std::unique_ptr<driver::Communicator> create_communicator(const driver::GroupSpec& spec);

}  // namespace npu::cann
