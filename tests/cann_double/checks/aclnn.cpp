#include "checks/check.h"

using Sizes = std::vector<int64_t>;

Handle tensor(void* data, Sizes sizes, Sizes strides, int64_t stored, int offset = 0,
              int type = 0) {
  return call<Handle>("aclCreateTensor", sizes.data(), sizes.size(), type, strides.data(), offset,
                      2, &stored, 1, data);
}

// Objects are made without a status, so it is asked for.
int status_of(Handle object) {
  return object ? 0 : call("aclrtGetLastError", 0);
}

TEST(bad_tensors) {
  start();
  char *data = allocate(64), *unpadded;
  alignas(32) float host[4];
  OK("aclrtMallocAlign32", &unpadded, 64, 0);
  refused(status_of(tensor(data + 4, {1}, {1}, 1)), 161002, "aligned to 32");
  refused(status_of(tensor(host, {1}, {1}, 1)), 161002, "not device memory");
  refused(status_of(tensor(data, {2}, {-1}, 4, 2)), 161002, "negative");
  refused(status_of(tensor(data, {2, 2}, {2, 1}, 4, 1)), 161002, "beyond its storage");
  refused(status_of(tensor(unpadded, {16}, {1}, 16)), 161002, "padding");
}

TEST(executors) {
  Handle stream = start(), executor;
  char *data = upload({1, 2, 3, 4}), *workspace = allocate(4096);
  Handle x = tensor(data, {2}, {2}, 4);
  size_t bytes;
  refused(call("aclnnNegGetWorkspaceSize", x, nullptr, &bytes, &executor), 161001, "null");
  OK("aclnnNegGetWorkspaceSize", x, x, &bytes, &executor);
  refused(call("aclnnNeg", workspace, bytes - 1, executor, stream), 161002, "workspace");
  OK("aclnnNegGetWorkspaceSize", x, x, &bytes, &executor);
  refused(call("aclnnSqrt", workspace, bytes, executor, stream), 161002, "from aclnnNeg");
  OK("aclnnNegGetWorkspaceSize", x, x, &bytes, &executor);
  Gate gate(stream);
  OK("aclnnNeg", workspace, bytes, executor, stream);
  refused(call("aclnnNeg", workspace, bytes, executor, stream), 161002, "not a live executor");
  refused(call("aclrtFree", workspace), 107000, "queued work");
  gate.open();
  OK("aclnnInplaceMulGetWorkspaceSize", x, x, &bytes, &executor);
  OK("aclSetAclOpExecutorRepeatable", executor);
  OK("aclDestroyTensor", x);
  for (int twice = 0; twice < 2; ++twice) OK("aclnnInplaceMul", workspace, bytes, executor, stream);
  OK("aclDestroyAclOpExecutor", executor);
  OK("aclrtSynchronizeStream", stream);
  check(download(data, 4) == std::vector<float>{1, 2, 81, 4});
  OK("aclFinalize");
}

TEST(a_list_owns_its_tensors) {
  start();
  Handle x = tensor(allocate(4), {1}, {1}, 1);
  OK("aclDestroyTensorList", call<Handle>("aclCreateTensorList", &x, 1));
  refused(call("aclDestroyTensor", x), 161002, "not a live tensor");
}

TEST(leaks_show_at_finalize_and_at_exit) {
  start();
  int64_t one = 1;
  call<Handle>("aclCreateIntArray", &one, 1);
  refused(call("aclFinalize"), 107000, "1 aclnn objects were leaked");
  call<Handle>("aclCreateScalar", &one, 9);
  expect_refusals(1);
}

TEST(bad_operands) {
  Handle stream = start(), executor;
  char* data = upload({1, 2, 3, 4});
  Handle all[] = {tensor(data, {2, 2}, {2, 1}, 4),
                  tensor(data, {2, 2}, {2, 1}, 4, 0, 3),
                  tensor(data, {2, 2}, {0, 1}, 4),
                  tensor(data, {1}, {1}, 1, 0, 3),
                  tensor(data, {1, 2}, {2, 1}, 2),
                  tensor(data, {1, 1, 2, 2}, {4, 4, 2, 1}, 4),
                  tensor(allocate(64), {1, 1, 2, 8}, {16, 16, 8, 1}, 16)};
  auto [floats, integers, repeated, index, row, heads, statistics] = all;
  size_t bytes;
  refused(call("aclnnMmGetWorkspaceSize", integers, integers, integers, 0, &bytes, &executor),
          161002, "int32 is not supported");
  refused(call("aclnnMulGetWorkspaceSize", floats, integers, integers, &bytes, &executor), 161002,
          "fp32 cannot be cast to int32");
  refused(call("aclnnNegGetWorkspaceSize", row, floats, &bytes, &executor), 161002, "shape");
  refused(call("aclnnNegGetWorkspaceSize", floats, repeated, &bytes, &executor), 161002, "overlap");
  refused(call("aclnnFlashAttentionScoreGetWorkspaceSize", heads, heads, heads, nullptr, nullptr,
               nullptr, nullptr, nullptr, 1.0, 1.0, 9, 9, 1, "BNSD", 0, 2, statistics, statistics,
               row, heads, &bytes, &executor),
          161002, "without a mask");
  OK("aclnnEmbeddingGetWorkspaceSize", floats, index, row, &bytes, &executor);
  OK("aclnnEmbedding", allocate(4096), bytes, executor, stream);
  refused(call("aclrtSynchronizeStream", stream), 507035, "not below 2");
  for (Handle each : all) OK("aclDestroyTensor", each);
}
