// RANK_TABLE_FILE, checked here because HCCL's own complaints do not say what is wrong.
#pragma once

#include <optional>
#include <string>

namespace npu::cann {

// The table in the form that HCCL takes: without a byte-order mark, and with every number as a
// string. Nothing if the variable is unset or its file does not exist. Throws if it is malformed.
std::optional<std::string> read_rank_table(int world_size);

}  // namespace npu::cann
