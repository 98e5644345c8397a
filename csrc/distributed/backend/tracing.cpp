#include "distributed/backend/tracing.h"

#include "distributed/backend/request.h"

namespace npu::hccl {
namespace {

std::string call_title(std::span<const Request> requests, int rank) {
  const driver::Operation& first = requests.front().operation;
  return requests.size() > 1 ? "hccl:coalesced" : title_of(first.kind, rank, first.peer);
}

std::string json_list(const auto& numbers) {
  return concat("[", c10::Join(", ", numbers), "]");
}

std::string element_count(const std::optional<OpRecord::Sizes>& sizes) {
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
void trace_op(const OpRecord& record, c10::Stream stream) {
  if (record.created_at == trace::Time()) return;  // It was called before the profiler started.
  const GroupIdentity& group = *record.group;
  trace::Details details{
      {"Collective name", trace::in_quotes(name_of(record.kind))},
      {"Process Group Name", trace::in_quotes(group.name)},
      {"Group size", std::to_string(group.global_ranks.size())},
      {"In msg nelems", element_count(record.input_sizes)},
      {"Out msg nelems", element_count(record.output_sizes)},
      {"dtype", trace::in_quotes(c10::toString(record.scalar_type))},
      {"element size", std::to_string(record.dtype.size)},
      {"group", std::to_string(group.number)},
      {"sequence", std::to_string(record.sequence)},
  };
  if (record.peer >= 0)
    details.emplace_back("peer", std::to_string(group.global_ranks[record.peer]));
  if (!record.sends.empty()) details.emplace_back("In split size", json_list(record.sends));
  if (!record.expects.empty()) details.emplace_back("Out split size", json_list(record.expects));
  if (record.listens()) details.emplace_back("listens", "true");
  if (record.site.file != nullptr)
    details.emplace_back("site", trace::in_quotes(record.site.text()));
  if (record.site.label != nullptr && !record.site.label->empty()) {
    details.emplace_back("label", trace::in_quotes(*record.site.label));
  }
  const auto describe_group = [&] {
    return concat("{\"name\": ", trace::in_quotes(group.name),
                  ", \"rank\": ", group.global_ranks[group.rank],
                  ", \"ranks\": ", json_list(group.global_ranks), "}");
  };
  trace::add({concat("hccl::", name_of(record.kind)), std::move(details), record.created_at,
              record.status, group.number, describe_group},
             stream);
}

}  // namespace npu::hccl
