#include "distributed/tracing.h"

#include "distributed/request.h"

namespace npu::hccl {
namespace {

std::string call_title(std::span<const Request> requests, int rank) {
  const driver::Operation& first = requests.front().operation;
  return requests.size() > 1 ? "hccl:coalesced" : title_of(first.kind, rank, first.peer);
}

std::string json_list(const auto& numbers) {
  return concat("[", c10::Join(", ", numbers), "]");
}

std::string element_count(const std::optional<Flight::Sizes>& sizes) {
  return std::to_string(sizes ? c10::multiply_integers(*sizes) : 0);
}

}  // namespace

std::unique_ptr<at::RecordFunction> trace_call(std::span<const Request> requests, int rank) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return nullptr;
  auto call = std::make_unique<at::RecordFunction>(std::move(*callbacks));
  std::vector<c10::IValue> tensors;
  for (const Request& request : requests) {
    const auto& given = request.inputs.empty() ? request.outputs : request.inputs;
    tensors.insert(tensors.end(), given.begin(), given.end());
  }
  call->_setAsync();
  call->before(call_title(requests, rank),
               c10::ArrayRef<const c10::IValue>(tensors.data(), tensors.size()));
  return call;
}

// The keys with capitals are those of NCCL's kernels, which other tools know.
void trace_flight(const Flight& flight, c10::Stream stream) {
  if (flight.created_at == trace::Time()) return;  // It was called before the profiler started.
  const GroupIdentity& group = *flight.group;
  trace::Details details{
      {"Collective name", trace::in_quotes(name_of(flight.kind))},
      {"Process Group Name", trace::in_quotes(group.name)},
      {"Group size", std::to_string(group.global_ranks.size())},
      {"In msg nelems", element_count(flight.input_sizes)},
      {"Out msg nelems", element_count(flight.output_sizes)},
      {"dtype", trace::in_quotes(c10::toString(flight.scalar_type))},
      {"element size", std::to_string(flight.dtype.size)},
      {"group", std::to_string(group.number)},
      {"sequence", std::to_string(flight.sequence)},
  };
  if (flight.peer >= 0)
    details.emplace_back("peer", std::to_string(group.global_ranks[flight.peer]));
  if (!flight.sends.empty()) details.emplace_back("In split size", json_list(flight.sends));
  if (!flight.expects.empty()) details.emplace_back("Out split size", json_list(flight.expects));
  if (flight.listens()) details.emplace_back("listens", "true");
  if (flight.site.file != nullptr)
    details.emplace_back("site", trace::in_quotes(flight.site.text()));
  if (flight.site.label != nullptr && !flight.site.label->empty()) {
    details.emplace_back("label", trace::in_quotes(*flight.site.label));
  }
  const auto describe_group = [&] {
    return concat("{\"name\": ", trace::in_quotes(group.name),
                  ", \"rank\": ", group.global_ranks[group.rank],
                  ", \"ranks\": ", json_list(group.global_ranks), "}");
  };
  trace::add({concat("hccl::", name_of(flight.kind)), std::move(details), flight.created_at,
              flight.receipt, group.number, describe_group},
             stream);
}

}  // namespace npu::hccl
