// The vendor's operators on lists of tensors, which take lists of a limited length.
#pragma once

#include "ops/cann/call.h"

namespace npu::ops::aclnn {

// Some entries of each of an operator's lists, none of them empty.
struct Piece {
  // What belongs to these entries, of something that the operator has for each.
  std::vector<at::Scalar> of(const std::vector<at::Scalar>& all) const;

  std::vector<std::vector<Tensor>> lists;
  std::vector<Tensor> out;  // In place, these are the first list's.
  std::vector<size_t> positions;
};

// An empty list stays empty in each piece.
void for_each_piece(std::initializer_list<List> lists, size_t length,
                    c10::function_ref<void(const Piece&)> launch);
// Runs a `_foreach_` operator, in pieces of one of the two lengths.
Results in_pieces(const Call& call, size_t in_place, size_t otherwise,
                  c10::function_ref<void(const Piece&)> launch);

// Autograd counts the versions of a list only through the loop that these operators replace.
void count_writes(List written);

// Whether the lists match in length and sizes, have one dtype and one device, and need no order.
Condition can_take_lists;

}  // namespace npu::ops::aclnn
