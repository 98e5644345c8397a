// An hccl all-reduce on one node, with no Python. Start it once for each rank:
//
//   for rank in 0 1 2 3; do build/all_reduce $rank 4 ./store & done; wait
//
// The last argument is a file that does not exist yet, in which the ranks meet.
#include <ATen/ATen.h>
#include <torch_npu/hccl.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

int main(int count, char** arguments) try {
  if (count != 4) throw std::invalid_argument("Usage: all_reduce RANK SIZE FILE");
  const int rank = std::stoi(arguments[1]), size = std::stoi(arguments[2]);

  const std::string device = "npu:" + std::to_string(rank);
  torch_npu::init_npu(device);
  const auto store = c10::make_intrusive<c10d::FileStore>(arguments[3], size);
  const auto group = torch_npu::create_hccl_group(store, rank, size, std::chrono::seconds(60));

  std::vector<at::Tensor> tensors{at::full({1024}, rank + 1.0, at::Device(device))};
  group->allreduce(tensors)->wait();
  const float sum = tensors[0].mean().item<float>();
  std::cout << c10::str("rank ", rank, " on ", torch_npu::driver_name(), ": sum ", sum, "\n");

  torch_npu::finalize_npu();
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
