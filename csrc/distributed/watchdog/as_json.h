// A rank's records as the monitor reads them.
#pragma once

#include "distributed/progress/rank_state.h"

namespace npu::watchdog {

std::string as_json(const RankState& state);
std::string as_json(const Trace& trace);

}  // namespace npu::watchdog
