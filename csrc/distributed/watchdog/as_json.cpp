#include "distributed/watchdog/as_json.h"

#include <nlohmann/json.hpp>

namespace npu::watchdog {

#define NPU_AS_JSON NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE
NPU_AS_JSON(Call, op, sequence, count, dtype, reduction, root, tag, site, label, age, sends,
            expects, waited)
NPU_AS_JSON(Queue, kind, peer, enqueued, started, completed, awaited, waited, timeout, calls,
            background, listens, marks)
NPU_AS_JSON(Totals, op, count, bytes, seconds, buckets)
NPU_AS_JSON(Timings, block, blocks, work_us, wait_us)
NPU_AS_JSON(Membership, id, name, number, members, state, failure, failed_for, unchecked, queues,
            timings, totals)
NPU_AS_JSON(RankState, rank, host, pid, device, ending, fault, detail, blocked, waits_elsewhere,
            paused, memory, groups)
NPU_AS_JSON(TraceEntry, group, kind, peer, call, state, collectives, transfers, input_sizes,
            output_sizes, scalar_type, created_ns, started_ns, ended_ns, timeout, awaited,
            background, listens)
NPU_AS_JSON(TracedGroup, number, name, members)
NPU_AS_JSON(Trace, rank, first, groups, entries)
#undef NPU_AS_JSON

namespace {

// A text that was cut to length may end in half a character.
std::string dump_any_text(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string as_json(const RankState& state) {
  return dump_any_text(state);
}

std::string as_json(const Trace& trace) {
  return dump_any_text(trace);
}

}  // namespace npu::watchdog
