#include "core/check/race_report.h"

#include "core/check/findings.h"

namespace npu::sanitizer {
namespace {

std::string name_of(c10::Stream stream) {
  return stream.id() == 0 ? concat("the default stream of ", stream.device())
                          : concat("stream ", stream.id(), " of ", stream.device());
}

std::string describe(const Operation& operation, const Operand& operand) {
  const c10::IntArrayRef sizes = operand.extent.sizes;
  const std::string place = !operation.stream           ? "the host"
                            : operation.has_work_object ? "its group's stream"
                                                        : name_of(*operation.stream);
  return concat(operation.name, operand.is_written ? " writes " : " reads ", operand.name,
                sizes.empty() ? "" : concat(" of size ", sizes), " on ", place);
}

struct Explanation {
  std::string problem, remedy;
};

Explanation explain(const Operation& later, const Conflict& conflict) {
  const Operation& earlier = conflict.earlier->operation;
  const std::string other = name_of(*earlier.stream);
  if (!later.stream) {
    return {"pinned memory is used before its copy has ended",
            concat("First call stream.synchronize() on ", other,
                   ", or event.synchronize() on an event recorded after the copy.")};
  }
  if (conflict.reused_by && earlier.stream != conflict.reused_by && !earlier.has_work_object) {
    return {"memory can be reused while another stream still uses the tensor that was freed",
            concat("Before the earlier tensor is freed, call tensor.record_stream(stream) with ",
                   other, ".")};
  }
  if (earlier.has_work_object && !conflict.reused_by) {
    return {concat("a buffer of ", earlier.name, " is used before it has been waited for"),
            concat("First call work.wait() on what ", earlier.name, " returned",
                   later.has_work_object ? "." : concat(", on ", name_of(*later.stream), "."))};
  }
  const c10::Stream awaited = conflict.reused_by.value_or(*earlier.stream);
  return {conflict.reused_by ? "new memory is used outside the stream that allocated it"
                             : "a tensor is used on two streams with no order between them",
          concat("First call torch.npu.current_stream().wait_stream(stream) with ",
                 name_of(awaited), ", or wait_event() for an event recorded there.")};
}

}  // namespace

void report_race(const Operation& later, const Operand& operand, const Conflict& conflict) {
  const auto [problem, remedy] = explain(later, conflict);
  const Operation& earlier = conflict.earlier->operation;
  const std::string now = describe(later, operand);
  const std::string before = describe(earlier, conflict.earlier->operand);
  if (findings::is_on()) {
    return findings::report({findings::Kind::kRace, problem,
                             concat("Data race: ", problem, ". ", now, ". Earlier, ", before, "."),
                             remedy, earlier.stack},
                            later.stack);
  }
  throw framework_error(Code::kValue, "Data race: ", problem, ".\n\n", now, ":\n",
                        format_stack(*later.stack), "\nEarlier, ", before, ":\n",
                        format_stack(*earlier.stack), "\n", remedy,
                        " (Found by TORCH_NPU_SANITIZER=1.)");
}

}  // namespace npu::sanitizer
