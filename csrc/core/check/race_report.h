#pragma once

#include "core/check/access_history.h"

namespace npu::sanitizer {

// Throws an error with both stacks and the remedy, or hands the race to `torch-npu check`.
void report_race(const Operation& later, const Operand& operand, const Conflict& conflict);

}  // namespace npu::sanitizer
