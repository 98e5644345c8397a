#include "distributed/diagnosis/wording.h"

#include <iomanip>

#include "driver/printable.h"
#include "driver/text.h"

namespace npu::diagnosis {

std::string name_ranks(const std::set<int>& ranks) {
  return npu::name_ranks(std::vector(ranks.begin(), ranks.end()));
}

std::string in_seconds(double seconds) {
  return concat(std::fixed, std::setprecision(seconds < 10 ? 1 : 0), seconds, " s");
}

const char* agreeing(const std::set<int>& ranks, const char* one, const char* many) {
  return ranks.size() == 1 ? one : many;
}

std::string describe(const Call& call) {
  std::string details;
  if (!call.dtype.empty())
    details = concat(call.count < 0 ? "uneven" : concat(call.count, " x"), " ", call.dtype);
  if (!call.reduction.empty()) details += ", " + call.reduction;
  if (call.root >= 0) details += concat(", root ", call.root);
  if (call.tag != 0) details += concat(", tag ", call.tag);
  return printable(concat(call.op, "(", details, ")"));
}

std::string at_site(const Call* call) {
  return call == nullptr || call->site.empty() ? "" : " at " + printable(call->site);
}

std::string describe_with_site(const Call& call) {
  return describe(call) + (call.label.empty() ? "" : " of " + printable(call.label)) +
         at_site(&call);
}

std::string describe(const Wait& wait) {
  const std::string group = concat("group '", printable(wait.group->model->name), "'");
  if (wait.is_joining()) return "the creation of " + group;
  const Call* call = wait.waiters.front().call;
  const std::string peer =
      wait.owner < 0 ? ""
                     : concat(wait.kind == "send" ? " to" : " from", " rank ", wait.peers.front());
  if (call != nullptr && !call->label.empty()) {
    return concat(printable(call->op + " of " + call->label), " (#", wait.sequence, peer, " in ",
                  group, ")");
  }
  return concat(printable(call ? call->op : wait.kind), " #", wait.sequence, peer,
                wait.owner < 0 ? " of " : " in ", group);
}

}  // namespace npu::diagnosis
