// Phrases that reports are made of. All are safe to print.
#pragma once

#include <set>

#include "distributed/diagnosis/job.h"

namespace npu::diagnosis {

std::string name_ranks(const std::set<int>& ranks);
std::string in_seconds(double seconds);
// `one` or `many`, to agree with the ranks.
const char* agreeing(const std::set<int>& ranks, const char* one, const char* many);
// "all_reduce(4 x float32, SUM)"
std::string describe(const Call& call);
// " at train.py:12 in step", or nothing.
std::string at_site(const Call* call);
// Both, with the label between them.
std::string describe_with_site(const Call& call);
// "all_reduce #12 of group '0'"
std::string describe(const Wait& wait);

}  // namespace npu::diagnosis
