// Parts of a float32 matrix that are small enough to stay in the cache, and their products.
#pragma once

#include <ATen/native/CPUBlas.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

namespace npu::ops::attention {

// As many numbers as the widest vector register holds.
inline constexpr int64_t kLanes = 16;

// A view of a tensor's memory.
template <typename Element>
struct Matrix {
  Element* data;
  int64_t rows, columns, row_stride, column_stride;

  Element& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix slice(int64_t first_row, int64_t count) const {
    return {data + first_row * row_stride, count, columns, row_stride, column_stride};
  }
};

// As much as both have. It goes row by row, so make that the order of the one outside the cache.
inline void copy(const Matrix<float> from, const Matrix<float> to) {
  const int64_t rows = std::min(from.rows, to.rows), columns = std::min(from.columns, to.columns);
  for (int64_t i = 0; i < rows; ++i) {
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::copy_n(&from.at(i, 0), columns, &to.at(i, 0));
    } else {
#pragma GCC unroll 8
      for (int64_t j = 0; j < columns; ++j) to.at(i, j) = from.at(i, j);
    }
  }
}

// A contiguous matrix that starts as zeros.
class Block {
 public:
  // In a launch this is the device's cached memory, which saves the page faults of malloc's.
  Block(int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        memory_(c10::GetCPUAllocator()->allocate(rows * columns * sizeof(float))) {
    std::fill_n(row(0), rows * columns, 0.f);
  }

  // Lengths are padded to whole vectors, which also leaves oneDNN few shapes to compile code for.
  static int64_t padded(int64_t length) { return (length + kLanes - 1) / kLanes * kLanes; }

  // A copy of a (position, feature) matrix, with a row or with a column for each position.
  static Block by_row(const Matrix<float>& source) {
    Block block(padded(source.rows), source.columns);
    copy(source, block.view());
    return block;
  }
  static Block by_column(const Matrix<float>& source) {
    Block block(source.columns, padded(source.rows));
    copy(source, block.view().transposed());
    return block;
  }

  Matrix<float> view() { return {row(0), rows_, columns_, columns_, 1}; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  float* row(int64_t index) { return static_cast<float*>(memory_.get()) + index * columns_; }
  const float* row(int64_t index) const { return const_cast<Block*>(this)->row(index); }

  // Takes the shape of the product, which must fit in the one that this block was made with.
  void assign_product(const Block& left, const Block& right) {
    rows_ = left.rows_;
    columns_ = right.columns_;
    multiply(left, right, /*adds=*/false);
  }
  void add_product(const Block& left, const Block& right) { multiply(left, right, /*adds=*/true); }

 private:
  void multiply(const Block& left, const Block& right, bool adds) {
    at::native::cpublas::brgemm(rows_, columns_, left.columns_, left.columns_, right.columns_,
                                columns_, adds, left.row(0), right.row(0), row(0));
  }

  int64_t rows_, columns_;
  c10::DataPtr memory_;
};

}  // namespace npu::ops::attention
