// Attention in float32, a block of scores at a time, for torch_npu/ops/_attention/host_kernels.py.
//
// The operators have CPU kernels only, so the fallback orders, captures and inspects them like any
// other. Tensors are (batch, head, position, feature), with any strides.
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include "ops/host/block_softmax.h"

namespace npu::ops::attention {
namespace {

using at::Tensor;

constexpr int64_t kBlockLength = 64;  // In queries, and in keys.
using PerQuery = std::array<float, kBlockLength>;

struct Range {
  int64_t first, count;
  int64_t end() const { return first + count; }
};

std::vector<Range> blocks_of(int64_t first, int64_t end) {
  std::vector<Range> blocks;
  for (; first < end; first += kBlockLength)
    blocks.push_back({first, std::min(kBlockLength, end - first)});
  return blocks;
}

// Its query i sees its key j if low <= j - i <= high, and the mask allows it.
struct Sequence {
  Range queries, keys;
  int64_t low, high;

  std::vector<Range> query_blocks() const { return blocks_of(0, queries.count); }
  // Keys that no query sees are never read, so they may hold anything.
  std::vector<Range> key_blocks() const {
    return blocks_of(std::max<int64_t>(low, 0), std::min(queries.count + high, keys.count));
  }
  bool sees_any(Range some_queries, Range some_keys) const {
    return some_keys.end() - 1 - some_queries.first >= low &&
           some_keys.first - (some_queries.end() - 1) <= high;
  }
};

// One sequence of one batch entry, with one of the key's heads and the query's heads that share it.
struct Task : Sequence {
  int64_t batch, key_head;
  Range heads;

  Matrix<float> of_queries(const Tensor& tensor, int64_t head, Range block) const {
    return matrix<float>(tensor, head).slice(queries.first + block.first, block.count);
  }
  Matrix<float> of_keys(const Tensor& tensor, Range block) const {
    return matrix<float>(tensor, key_head).slice(keys.first + block.first, block.count);
  }
  template <typename Element>
  Matrix<Element> matrix(const Tensor& tensor, int64_t head) const {
    const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    auto* data = static_cast<Element*>(const_cast<void*>(tensor.const_data_ptr()));
    return {data + batch * strides[0] + head * strides[1], sizes[2], sizes[3], strides[2],
            strides[3]};
  }

  // Sets the scores that are not seen to minus infinity, and those of the padding too.
  void hide(Block& scores, const std::optional<Tensor>& mask, int64_t head, Range some_queries,
            Range some_keys) const {
    for (int64_t key = 0; key < scores.rows(); ++key) {
      const int64_t diagonal = some_keys.first + key - some_queries.first;
      const int64_t count = key < some_keys.count ? some_queries.count : 0;
      float* row = scores.row(key);
      std::fill(row, row + std::clamp<int64_t>(diagonal - high, 0, count), -kInfinity);
      std::fill(row + std::clamp<int64_t>(diagonal - low + 1, 0, count), row + scores.columns(),
                -kInfinity);
    }
    if (!mask) return;
    const auto hidden = matrix<uint8_t>(*mask, head).slice(some_queries.first, some_queries.count);
    for (int64_t query = 0; query < some_queries.count; ++query) {
      for (int64_t key = 0; key < some_keys.count; ++key) {
        float& score = scores.row(key)[query];
        score = select(hidden.at(query, some_keys.first + key) != 0, -kInfinity, score);
      }
    }
  }
};

struct Inputs {
  const Tensor &query, &key, &value;
  const std::optional<Tensor>&
      mask;                    // Not zero where it hides, and counted from a sequence's start.
  c10::IntArrayRef sequences;  // The six numbers of each Sequence.

  void check(const Tensor& tensor, const Tensor& positions, int64_t features) const {
    const std::array sizes{query.size(0), positions.size(1), positions.size(2), features};
    TORCH_CHECK(tensor.scalar_type() == at::kFloat && tensor.sizes() == c10::IntArrayRef(sizes) &&
                    tensor.numel() > 0,
                "Attention's kernel needs a float32 tensor of size ", c10::IntArrayRef(sizes),
                " that is not empty, but got ", tensor.toString(), tensor.sizes(), ".");
  }

  std::vector<Sequence> checked_sequences() const {
    const auto fits = [](Range range, int64_t length) {
      return range.first >= 0 && range.count >= 0 && range.count <= length - range.first;
    };
    TORCH_CHECK(sequences.size() % 6 == 0, "Attention's kernel needs six numbers a sequence.");
    std::vector<Sequence> all;
    for (const int64_t* each = sequences.begin(); each != sequences.end(); each += 6) {
      const Range queries{each[0], each[1]}, keys{each[2], each[3]};
      TORCH_CHECK(fits(queries, query.size(2)) && fits(keys, key.size(2)),
                  "A sequence lies outside attention's tensors.");
      TORCH_CHECK(!mask || (mask->dim() == 4 && mask->element_size() == 1 &&
                            mask->sizes().slice(0, 2) == query.sizes().slice(0, 2) &&
                            mask->size(2) >= queries.count && mask->size(3) >= keys.count),
                  "Attention's mask does not have a byte for each score.");
      all.push_back({queries, keys, std::clamp(each[4], -queries.count, keys.count),
                     std::clamp(each[5], -queries.count, keys.count)});
    }
    return all;
  }

  // Tasks share nothing that they write, so results do not depend on the number of threads.
  void for_each_task(c10::function_ref<void(const Task&)> run) const {
    check(query, query, query.size(3));
    check(key, key, query.size(3));
    check(value, key, value.size(3));
    const int64_t key_heads = key.size(1), group = query.size(1) / key_heads;
    const std::vector<Sequence> all = checked_sequences();
    const auto run_some = [&](char** data, const int64_t* strides, int64_t count,
                              int64_t /*rows*/) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t number = *reinterpret_cast<const int64_t*>(data[0] + i * strides[0]);
        const int64_t batch = number / key_heads, head = number % key_heads;
        for (const Sequence& each : all) run({each, batch, head, {head * group, group}});
      }
    };
    // at::parallel_for would be serial here, since this library is built without OpenMP.
    const Tensor numbers = at::arange(query.size(0) * key_heads, at::kLong);
    at::TensorIteratorConfig().add_const_input(numbers).build().for_each(run_some,
                                                                         /*grain_size=*/1);
  }
};

Block scaled(Block block, double scale) {
  PerQuery factors;
  factors.fill(static_cast<float>(scale));
  scale_columns(block, factors.data());
  return block;
}

// A query that sees nothing has no weights.
float inverse(float sum) {
  return sum == 0 ? 0 : 1 / sum;
}

// Writes only what belongs to a sequence's queries.
void forward(const Tensor& query, const Tensor& key, const Tensor& value,
             const std::optional<Tensor>& mask, c10::IntArrayRef sequences, double scale,
             const Tensor& out, const Tensor& row_max, const Tensor& row_sum) {
  struct KeyBlock {
    Range range;
    Block keys, values_by_column;
  };
  const Inputs inputs{query, key, value, mask, sequences};
  inputs.check(out, query, value.size(3));
  for (const Tensor* each : {&row_max, &row_sum}) inputs.check(*each, query, 1);
  inputs.for_each_task([&](const Task& task) {
    std::vector<KeyBlock> key_blocks;
    for (const Range keys : task.key_blocks()) {
      key_blocks.push_back({keys, Block::by_row(task.of_keys(key, keys)),
                            Block::by_column(task.of_keys(value, keys))});
    }
    Block scores(kBlockLength, kBlockLength);
    for (int64_t head = task.heads.first; head < task.heads.end(); ++head) {
      for (const Range queries : task.query_blocks()) {
        const auto part = [&](const Tensor& tensor) {
          return task.of_queries(tensor, head, queries);
        };
        const Block queries_by_column = scaled(Block::by_column(part(query)), scale);
        Block mixed(value.size(3), queries_by_column.columns());
        PerQuery maxima, sums{};
        maxima.fill(std::numeric_limits<float>::lowest());
        for (const KeyBlock& each : key_blocks) {
          if (!task.sees_any(queries, each.range)) continue;
          scores.assign_product(each.keys, queries_by_column);
          task.hide(scores, mask, head, queries, each.range);
          update_softmax(scores, maxima.data(), sums.data(), mixed);
          mixed.add_product(each.values_by_column, scores);
        }
        const Matrix<float> tops = part(row_max), totals = part(row_sum);
        PerQuery inverse_sums{};
        for (int64_t i = 0; i < queries.count; ++i) {
          tops.at(i, 0) = maxima[i];
          totals.at(i, 0) = sums[i];
          inverse_sums[i] = inverse(sums[i]);
        }
        scale_columns(mixed, inverse_sums.data());
        copy(mixed.view().transposed(), part(out));
      }
    }
  });
}

// Writes only what belongs to a sequence's queries, and to the keys that those can see.
void backward(const Tensor& query, const Tensor& key, const Tensor& value,
              const std::optional<Tensor>& mask, c10::IntArrayRef sequences, double scale,
              const Tensor& grad, const Tensor& out, const Tensor& row_max, const Tensor& row_sum,
              const Tensor& dquery, const Tensor& dkey, const Tensor& dvalue) {
  struct KeyBlock {
    Range range;
    Block keys, keys_by_column, values;
    Block dkeys{keys.rows(), keys.columns()}, dvalues{values.rows(), values.columns()};
  };
  const Inputs inputs{query, key, value, mask, sequences};
  for (const Tensor* each : {&grad, &out}) inputs.check(*each, query, value.size(3));
  for (const Tensor* each : {&row_max, &row_sum}) inputs.check(*each, query, 1);
  inputs.check(dquery, query, query.size(3));
  inputs.check(dkey, key, query.size(3));
  inputs.check(dvalue, key, value.size(3));
  inputs.for_each_task([&](const Task& task) {
    std::vector<KeyBlock> key_blocks;
    for (const Range keys : task.key_blocks()) {
      const Matrix<float> some = task.of_keys(key, keys);
      key_blocks.push_back({keys, Block::by_row(some), Block::by_column(some),
                            Block::by_row(task.of_keys(value, keys))});
    }
    Block weights(kBlockLength, kBlockLength), dscores(kBlockLength, kBlockLength);
    for (int64_t head = task.heads.first; head < task.heads.end(); ++head) {
      for (const Range queries : task.query_blocks()) {
        const auto part = [&](const Tensor& tensor) {
          return task.of_queries(tensor, head, queries);
        };
        const Block queries_by_row = Block::by_row(part(query));
        const Block queries_by_column = scaled(Block::by_column(part(query)), scale);
        const Block grads = Block::by_row(part(grad)),
                    grads_by_column = Block::by_column(part(grad));
        const Matrix<float> tops = part(row_max), totals = part(row_sum);
        PerQuery maxima{}, inverse_sums{}, means{};
        for (int64_t i = 0; i < queries.count; ++i) {
          maxima[i] = tops.at(i, 0);
          inverse_sums[i] = inverse(totals.at(i, 0));
        }
        add_column_products(grads_by_column, Block::by_column(part(out)), means.data());
        Block dqueries(queries_by_column.rows(), queries_by_column.columns());
        for (KeyBlock& each : key_blocks) {
          if (!task.sees_any(queries, each.range)) continue;
          weights.assign_product(each.keys, queries_by_column);
          task.hide(weights, mask, head, queries, each.range);
          dscores.assign_product(each.values, grads_by_column);
          softmax_backward(weights.row(0), dscores.row(0), weights.rows(), weights.columns(),
                           maxima.data(), inverse_sums.data(), means.data(),
                           static_cast<float>(scale));
          each.dvalues.add_product(weights, grads);
          each.dkeys.add_product(dscores, queries_by_row);
          dqueries.add_product(each.keys_by_column, dscores);
        }
        copy(dqueries.view().transposed(), part(dquery));
      }
    }
    for (KeyBlock& each : key_blocks) {
      copy(each.dkeys.view(), task.of_keys(dkey, each.range));
      copy(each.dvalues.view(), task.of_keys(dvalue, each.range));
    }
  });
}

TORCH_LIBRARY(npu_host, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, int[] sequences, "
      "float scale, Tensor(a!) out, Tensor(b!) row_max, Tensor(c!) row_sum) -> ()",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(forward)));
  library.def(
      "attention_backward(Tensor query, Tensor key, Tensor value, Tensor? mask, int[] sequences, "
      "float scale, Tensor grad, Tensor out, Tensor row_max, Tensor row_sum, Tensor(a!) dquery, "
      "Tensor(b!) dkey, Tensor(c!) dvalue) -> ()",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(backward)));
}

}  // namespace
}  // namespace npu::ops::attention
