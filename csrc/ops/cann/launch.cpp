#include "ops/cann/launch.h"

#include "core/memory/allocator.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "core/runtime/stream.h"
#include "driver/cann/runtime/installation.h"
#include "driver/cann/runtime/stream.h"
#include "ops/cann/model_step.h"
#include "profiler/trace.h"

namespace npu::ops::aclnn {
namespace {

using cann::Function;
using cann::Library;

NPU_CANN_FUNCTION(kOperators, aclCreateTensor,
                  Handle(const int64_t* sizes, uint64_t rank, int32_t dtype, const int64_t* strides,
                         int64_t offset, int32_t format, const int64_t* storage_sizes,
                         uint64_t storage_rank, void* data));
NPU_CANN_FUNCTION(kOperators, aclCreateScalar, Handle(const void* value, int32_t dtype));
NPU_CANN_FUNCTION(kOperators, aclCreateIntArray, Handle(const int64_t*, uint64_t));
NPU_CANN_FUNCTION(kOperators, aclCreateBoolArray, Handle(const bool*, uint64_t));
NPU_CANN_FUNCTION(kOperators, aclCreateTensorList, Handle(const Handle*, uint64_t));
NPU_CANN_FUNCTION(kOperators, aclCreateScalarList, Handle(const Handle*, uint64_t));
NPU_CANN_FUNCTION(kOperators, aclGetViewShape, int(Handle, int64_t** sizes, uint64_t* rank));
NPU_CANN_FUNCTION(kOperators, aclDestroyScalarList, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyTensor, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyScalar, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyIntArray, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyBoolArray, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyTensorList, int(Handle));
NPU_CANN_FUNCTION(kOperators, aclDestroyAclOpExecutor, int(Handle));

constexpr uintptr_t kBaseAlignment = 32;

constexpr std::pair<Dtype, int32_t> kDtypeCodes[] = {
    {at::kFloat, 0},     {at::kHalf, 1},          {at::kChar, 2},    {at::kInt, 3},
    {at::kByte, 4},      {at::kShort, 6},         {at::kUInt16, 7},  {at::kUInt32, 8},
    {at::kLong, 9},      {at::kUInt64, 10},       {at::kDouble, 11}, {at::kBool, 12},
    {at::kBFloat16, 27}, {at::kComplexFloat, 16},
};

// Operators read the process's option from CANN 9.0, and the context's before. The thread must be
// bound to the device.
void follow_determinism(DeviceIndex device) {
  static std::atomic<bool> is_on_for_process;
  static std::array<std::atomic<bool>, kMaxDevices> is_on;
  const bool wanted = at::globalContext().deterministicAlgorithms();
  if (is_on_for_process != wanted) {
    if (cann::aclrtSetSysParamOpt.exists())
      cann::aclrtSetSysParamOpt(cann::kDeterministicKernels, wanted);
    is_on_for_process = wanted;
  }
  if (is_on[device] == wanted) return;
  cann::aclrtCtxSetSysParamOpt(cann::kDeterministicKernels, wanted);
  is_on[device] = wanted;
}

std::string_view chip_name() {
  const char* chip = cann::aclrtGetSocName.unchecked();
  return chip == nullptr ? "" : chip;
}

// The table of operators is that of the 910B1 and its successors. An older card would fail at some
// operator in the middle of a step.
void check_chip() {
  const std::string_view name = chip_name();
  if (name != "Ascend910" && name != "Ascend910A" && name != "Ascend910B" &&
      !name.starts_with("Ascend910P") && !name.starts_with("Ascend310P")) {
    return;
  }
  raise(ops_error(
      Code::kNotSupported, "The ", name, " is too old for this package's operators: it ",
      "has no bfloat16 and no float32 matrix products. Use an Atlas A2 card (Ascend910B1 ",
      "to Ascend910B4) or a later one."));
}

c10::DataPtr workspace_for(Handle executor, uint64_t bytes, c10::Stream stream) try {
  return bytes == 0 ? c10::DataPtr() : allocator().allocate(bytes, stream);
} catch (...) {
  if (aclDestroyAclOpExecutor.exists()) aclDestroyAclOpExecutor.unchecked(executor);
  throw;
}

}  // namespace

bool is_950() {
  static const bool is = chip_name().starts_with("Ascend950");
  return is;
}

// An operator on empty tensors can come before any device has been opened.
Launch::Launch() {
  [[maybe_unused]] static const bool is_started = (cann::start_runtime(), true);
}

Launch::~Launch() {
  for (const auto& [object, destroy] : objects_) destroy->unchecked(object);
}

Handle Launch::own(Handle object, const cann::Symbol& create, const Destroy& destroy) {
  if (object == nullptr) raise(ops_error(Code::kAcl, create.name(), " made no object."));
  destroy.address();  // The destructor must not be the one to find it missing.
  objects_.emplace_back(object, &destroy);
  return object;
}

Handle Launch::describe(In tensor, int32_t format) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.is_privateuseone() || (device_ >= 0 && tensor.get_device() != device_)) {
    raise(ops_error(Code::kParam, "Expected all tensors to be on the same NPU, but found one on ",
                    tensor.device(), ". Move them to one device with .to()."));
  }
  device_ = tensor.device().index();
  check_has_memory(*tensor.unsafeGetTensorImpl());
  // The storage of a tensor from from_blob can start at any element.
  const auto start = reinterpret_cast<uintptr_t>(tensor.storage().data());
  const uintptr_t slack = start % kBaseAlignment;
  const size_t item = tensor.itemsize();
  if (slack % item != 0) {
    raise(ops_error(Code::kPointer, "A tensor's memory is not aligned to its ", item,
                    "-byte elements. Use .clone() of it."));
  }
  const auto stored = static_cast<int64_t>((slack + tensor.storage().nbytes()) / item);
  const Handle made = aclCreateTensor.unchecked(
      tensor.sizes().data(), tensor.dim(), pass(tensor.scalar_type()), tensor.strides().data(),
      tensor.numel() == 0 ? 0 : tensor.storage_offset() + slack / item, format, &stored, 1,
      reinterpret_cast<void*>(start - slack));
  return own(made, aclCreateTensor, aclDestroyTensor);
}

Handle Launch::pass(Out output) {
  writes_ |= output.tensor.defined() && output.tensor.numel() > 0;
  const Handle handle = pass(output.tensor);
  if (output.is_sized_by_kernel) {
    aclGetViewShape.address();  // Throws while the call can still fall back.
    sized_by_kernel_.emplace_back(handle, &output.tensor);
  }
  return handle;
}

Handle Launch::pass(Image image) {
  const int64_t rank = image.tensor.defined() ? image.tensor.dim() : 0;
  return describe(image.tensor, rank == 3   ? cann::kNclFormat
                                : rank == 4 ? cann::kNchwFormat
                                : rank == 5 ? cann::kNcdhwFormat
                                            : cann::kPlainFormat);
}

Handle Launch::pass(OutImage output) {
  writes_ |= output.tensor.defined() && output.tensor.numel() > 0;
  return pass(Image(output.tensor));
}

Handle Launch::scalar(const void* value, Dtype type) {
  return own(aclCreateScalar.unchecked(value, pass(type)), aclCreateScalar, aclDestroyScalar);
}

Handle Launch::pass(Number number) {
  if (!number) return nullptr;
  const auto make = [&](auto value, Dtype type) { return scalar(&value, type); };
  return number->isFloatingPoint() ? make(number->toDouble(), at::kDouble)
         : number->isBoolean()     ? make(number->toBool(), at::kBool)
                                   : make(number->toLong(), at::kLong);
}

Handle Launch::pass(Numbers numbers) {
  const size_t first = objects_.size();
  for (const at::Scalar& each : numbers) {
    const auto value = static_cast<float>(each.toDouble());  // The one dtype that lists may have.
    scalar(&value, at::kFloat);
  }
  return list_from(first, aclCreateScalarList, aclDestroyScalarList);
}

Handle Launch::pass(Ints values) {
  return own(aclCreateIntArray.unchecked(values.data(), values.size()), aclCreateIntArray,
             aclDestroyIntArray);
}

Handle Launch::pass(Bools values) {
  return own(aclCreateBoolArray.unchecked(values.data(), values.size()), aclCreateBoolArray,
             aclDestroyBoolArray);
}

Handle Launch::pass(List tensors) {
  const size_t first = objects_.size();
  for (const Tensor& tensor : tensors) pass(tensor);
  return list_from(first, aclCreateTensorList, aclDestroyTensorList);
}

Handle Launch::pass(OutList outputs) {
  writes_ |= std::ranges::any_of(outputs, [](In each) { return each.numel() > 0; });
  return pass(List(outputs));
}

Handle Launch::list_from(size_t first, const CreateList& create, const Destroy& destroy) {
  if (first == objects_.size()) return nullptr;
  c10::SmallVector<Handle, 48> members;
  for (size_t i = first; i < objects_.size(); ++i) members.push_back(objects_[i].first);
  const Handle list = create.unchecked(members.data(), members.size());
  if (list != nullptr) objects_.resize(first);  // A list destroys its members.
  return own(list, create, destroy);
}

int32_t Launch::pass(Dtype type) {
  for (const auto& [known, code] : kDtypeCodes) {
    if (known == type) return code;
  }
  raise(ops_error(Code::kInternal, "A native operator was given the dtype ", type, "."));
}

void Launch::run(const cann::Symbol& plan, const cann::Symbol& execute, Planner planner) const {
  if (!writes_) return;
  const c10::Stream current = current_stream(device_);
  if (!sized_by_kernel_.empty()) {
    if (const auto capture = current_capture(device_)) {
      capture->refuse("An operator whose result has a size that depends on data");
    }
    note_synchronization();
  }
  auto& stream = static_cast<cann::Stream&>(driver_stream(current));
  cann::Device& device = stream.device();
  const auto check = [&](const cann::Symbol& symbol, int code) {
    if (device.check(Library::kOperators, symbol.name(), code)) return;
    check_fault(device_);
    raise(ops_error(Code::kAcl, execute.name(), " did not run, because earlier work on npu:",
                    static_cast<int>(device_), " has failed or was aborted."));
  };
  check_fault(device_);
  using Execute = int (*)(void* workspace, uint64_t bytes, Handle executor, Handle stream);
  const auto enqueue = reinterpret_cast<Execute>(execute.address());
  uint64_t bytes = 0;
  Handle executor = nullptr;
  device.bind();
  [[maybe_unused]] static const bool is_known_chip = (check_chip(), true);
  follow_determinism(device_);
  check(plan, planner(plan.address(), &bytes, &executor));
  // Only later work of this stream can get the memory next, so it may be freed at once.
  const c10::DataPtr workspace = workspace_for(executor, bytes, current);
  device.bind();  // An allocation that is short of memory visits other devices.
  {
    const trace::Scope traced(trace::Work::kKernel, execute.name(), current);
    int code = 0;
    enqueue_on(current, [&](driver::Stream& target) {
      code = enqueue(workspace.get(), bytes, executor, target.handle());
    });
    check(execute, code);
  }
  if (!sized_by_kernel_.empty()) return resize_outputs(current);
  if (runtime_options().launch_blocking) synchronize(current);
}

void Launch::resize_outputs(c10::Stream stream) const {
  synchronize(stream);
  for (const auto& [handle, tensor] : sized_by_kernel_) {
    int64_t* sizes = nullptr;
    uint64_t rank = 0;
    const int code = aclGetViewShape.unchecked(handle, &sizes, &rank);
    const std::unique_ptr<int64_t[]> owned(sizes);
    if (code != 0)
      raise(ops_error(Code::kAcl, "aclGetViewShape failed with CANN error ", code, "."));
    tensor->resize_(Ints(sizes, rank));
  }
}

}  // namespace npu::ops::aclnn
