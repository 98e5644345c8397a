#include "ops/cann/kernels/lists.h"

#include "ops/cann/kernels/rows.h"

namespace npu::ops::aclnn {
namespace {

constexpr size_t kLongestForNorms = 24, kLongestForCopies = 48;

std::vector<std::vector<Tensor>> lists_of(const Call& call) {
  std::vector<std::vector<Tensor>> lists;
  for (const c10::IValue& value : call.values) {
    if (value.isTensorList()) lists.push_back(value.toTensorVector());
  }
  return lists;
}

void cut(c10::ArrayRef<List> lists, List out, size_t length,
         c10::function_ref<void(const Piece&)> launch) {
  Piece piece;
  for (size_t i = 0; i < out.size(); ++i) {
    if (lists.front()[i].numel() > 0) {
      piece.lists.resize(lists.size());
      for (size_t k = 0; k < lists.size(); ++k) {
        if (!lists[k].empty()) piece.lists[k].push_back(lists[k][i]);
      }
      piece.out.push_back(out[i]);
      piece.positions.push_back(i);
    }
    if (piece.out.size() == length || (i + 1 == out.size() && !piece.out.empty())) {
      launch(std::exchange(piece, {}));
    }
  }
}

// Each list has one dtype. The vendor's outputs must be contiguous.
bool are_alike(const std::vector<std::vector<Tensor>>& lists) {
  const std::vector<Tensor>& first = lists.front();
  return std::ranges::all_of(lists, [&](const std::vector<Tensor>& list) {
    return std::ranges::equal(list, first, [&](In each, In peer) {
      return each.dtype() == list.front().dtype() && each.sizes() == peer.sizes() &&
             each.is_contiguous() && !each.is_cpu() && each.device() == first.front().device();
    });
  });
}

// Whether what an entry writes is read or written by no other, since one launch keeps no order. The
// tensors of the lists are contiguous.
bool are_independent(const Call& call, const std::vector<std::vector<Tensor>>& lists) {
  if (!call.is_in_place()) return true;
  using Span = std::pair<uintptr_t, uintptr_t>;
  const auto span_of = [](In each) {
    // Unlike data_ptr(), this does not throw for a storage that was freed.
    const auto begin = reinterpret_cast<uintptr_t>(each.storage().data()) +
                       each.storage_offset() * each.itemsize();
    return Span(begin, begin + each.nbytes());
  };
  std::vector<Span> written;
  for (const Tensor& each : lists.front()) {
    if (each.numel() > 0) written.push_back(span_of(each));
  }
  std::ranges::sort(written);
  const auto overlap = [](Span a, Span b) { return a.second > b.first; };
  if (std::ranges::adjacent_find(written, overlap) != written.end()) return false;
  const auto is_written = [&](Span read) {
    const auto next = std::ranges::upper_bound(written, read.first, {}, &Span::second);
    return next != written.end() && next->first < read.second;
  };
  for (const auto& list : std::span(lists).subspan(1)) {
    for (size_t i = 0; i < list.size(); ++i) {
      if (span_of(list[i]) != span_of(lists.front()[i]) && is_written(span_of(list[i])))
        return false;
    }
  }
  return !call["other"].isTensor() || !is_written(span_of(call.tensor("other")));
}

// The vendor rounds a number to fp16 for such a list, and keeps it in fp32 for the others.
bool stays_whole(const c10::IValue& value, Dtype type) {
  if (value.isList()) {
    return std::ranges::all_of(value.toListRef(),
                               [&](auto& each) { return stays_whole(each, type); });
  }
  return !value.isScalar() || (!value.isBool() && !value.isComplexDouble() &&
                               (type != at::kHalf || !is_rounded_by(type, value.toScalar())));
}

}  // namespace

std::vector<at::Scalar> Piece::of(const std::vector<at::Scalar>& all) const {
  std::vector<at::Scalar> own;
  for (const size_t position : positions) own.push_back(all[position]);
  return own;
}

void for_each_piece(std::initializer_list<List> lists, size_t length,
                    c10::function_ref<void(const Piece&)> launch) {
  cut(lists, *lists.begin(), length, launch);
}

void count_writes(List written) {
  for (const Tensor& each : written) each.unsafeGetTensorImpl()->bump_version();
}

bool can_take_lists(const Call& call) {
  const auto lists = lists_of(call);
  const Dtype type = call.first().scalar_type();
  const c10::IValue& numbers = call["scalars"];
  return are_alike(lists) && are_independent(call, lists) &&
         std::ranges::all_of(lists, [&](auto& list) { return list.front().dtype() == type; }) &&
         (numbers.isNone() || numbers.toListRef().size() == lists.front().size()) &&
         std::ranges::all_of(call.values, [&](auto& each) { return stays_whole(each, type); });
}

Results in_pieces(const Call& call, size_t in_place, size_t otherwise,
                  c10::function_ref<void(const Piece&)> launch) {
  const auto owned = lists_of(call);
  const std::vector<List> lists(owned.begin(), owned.end());
  if (call.is_in_place()) {
    cut(lists, lists.front(), in_place, launch);
    count_writes(lists.front());
    return {};
  }
  std::vector<Tensor> out;
  for (const Tensor& each : lists.front()) out.push_back(fresh(each));
  cut(lists, out, otherwise, launch);
  return {out};
}

// The factor is on the device, so nobody knows whether fp16 would hold a wider one. And that may
// widen a result.
bool can_scale_lists(const Call& call) {
  const Tensor factor = call.tensor("other"), first = call.first();
  return factor.dim() == 0 && factor.device() == first.device() && factor.is_floating_point() &&
         (factor.dtype() == first.dtype() ||
          (call.is_in_place() && first.scalar_type() != at::kHalf));
}

Tensor list_factor(const Tensor& factor, const Tensor& like) {
  return converted(factor, like.scalar_type() == at::kHalf ? at::kHalf : at::kFloat).view(1);
}

// The vendor's function for a list of numbers would round them to the tensors' dtype. An
// optimizer's are mostly all the same, so each run of equal ones is one launch.
Results addcdiv_lists(const Call& call) {
  const auto all = call["scalars"].to<std::vector<at::Scalar>>();
  return in_pieces(call, 16, 12, [&](const Piece& piece) {
    const std::vector<at::Scalar> numbers = piece.of(all);
    for (size_t begin = 0, end = 0; begin < numbers.size(); begin = end) {
      const double number = numbers[begin].toDouble();
      while (++end < numbers.size() && numbers[end].toDouble() == number) {
      }
      const auto run = [&](List list) { return list.slice(begin, end - begin); };
      ForeachAddcdivScalarV2(run(piece.lists[0]), run(piece.lists[1]), run(piece.lists[2]), number,
                             run(piece.out));
    }
  });
}

Results list_norms(const Call& call) {
  const std::vector<Tensor> tensors = call["self"].toTensorVector();
  std::vector<Tensor> norms;
  for (const Tensor& each : tensors) {
    norms.push_back(each.numel() > 0 ? fresh(each, {}) : fresh(each, {}).zero_());
  }
  cut({tensors}, norms, kLongestForNorms, [&](const Piece& piece) {
    ForeachNorm(piece.lists[0], real(*call.number("ord")), piece.out);
  });
  return {norms};
}

// The vendor converts only between fp32 and half precision.
bool can_copy_lists(const Call& call) {
  const auto lists = lists_of(call);
  if (!are_alike(lists) || !are_independent(call, lists)) return false;
  const Dtype to = lists[0].front().scalar_type(), from = lists[1].front().scalar_type();
  return to == from || (has(kFloats, to) && has(kFloats, from) && has(types(to, from), at::kFloat));
}

Results copy_lists(const Call& call) {
  return in_pieces(call, kLongestForCopies, kLongestForCopies,
                   [](const Piece& piece) { ForeachCopy(piece.lists[1], piece.out); });
}

}  // namespace npu::ops::aclnn
