#include "ops/host/dump.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iomanip>

#include "core/runtime/errors.h"

namespace npu::ops {
namespace {

using at::Tensor;

constexpr int kDumpVersion = 1;

std::string new_folder(const std::string& parent) {
  std::error_code failure;
  std::filesystem::create_directories(parent, failure);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::string path = concat(parent, "/", std::put_time(localtime_r(&now, &local), "%Y%m%d%H%M%S"),
                            "-", getpid(), "-XXXXXX");
  if (mkdtemp(path.data()) == nullptr) raise(system_error("create a dump folder in " + parent));
  return path;
}

// "add.Tensor" for aten::add.Tensor.
std::string short_name(const c10::OperatorName& name) {
  const std::string base = name.name.substr(name.name.rfind(':') + 1);
  return name.overload_name.empty() ? base : base + "." + name.overload_name;
}

bool is_named(const c10::OperatorName& name, const std::string& wanted) {
  const std::string full = short_name(name), base = full.substr(0, full.find('.'));
  return strcasecmp(wanted.c_str(), full.c_str()) == 0 ||
         strcasecmp(wanted.c_str(), base.c_str()) == 0;
}

// Null for a dtype that the format lacks.
const char* stored_type(at::ScalarType type) {
  constexpr std::pair<at::ScalarType, const char*> kTypes[] = {
      {at::kFloat, "F32"},
      {at::kHalf, "F16"},
      {at::kBFloat16, "BF16"},
      {at::kDouble, "F64"},
      {at::kLong, "I64"},
      {at::kInt, "I32"},
      {at::kShort, "I16"},
      {at::kChar, "I8"},
      {at::kUInt64, "U64"},
      {at::kUInt32, "U32"},
      {at::kUInt16, "U16"},
      {at::kByte, "U8"},
      {at::kBool, "BOOL"},
      {at::kFloat8_e4m3fn, "F8_E4M3"},
      {at::kFloat8_e5m2, "F8_E5M2"},
  };
  for (const auto& [each, name] : kTypes) {
    if (each == type) return name;
  }
  return nullptr;
}

Tensor storable_copy(const Tensor& tensor) {
  Tensor copy = tensor.layout() == at::kStrided ? tensor : tensor.to_dense();
  copy = copy.resolve_conj().resolve_neg().clone(at::MemoryFormat::Contiguous);
  if (copy.is_complex()) return at::view_as_real(copy);
  return stored_type(copy.scalar_type()) ? copy : copy.unsqueeze(-1).view(at::kByte);
}

std::string header_of(const c10::OperatorName& name, int device, const Dump::Entries& entries) {
  std::ostringstream json;
  json << R"({"__metadata__":{"version":")" << kDumpVersion << R"(","operator":")" << name
       << R"(","device":"npu:)" << device << R"("})";
  size_t offset = 0;
  for (const auto& [key, tensor] : entries) {
    json << R"(,")" << key << R"(":{"dtype":")" << stored_type(tensor.scalar_type())
         << R"(","shape":)" << tensor.sizes() << R"(,"data_offsets":[)" << offset << ","
         << offset + tensor.nbytes() << "]}";
    offset += tensor.nbytes();
  }
  std::string header = json.str() + "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  return header;
}

}  // namespace

Dump::Dump(driver::DumpRequest request)
    : request_(std::move(request)), folder_(new_folder(request_.folder)) {}

bool Dump::covers(const c10::OperatorName& name) const {
  return request_.operators.empty() ||
         std::ranges::any_of(request_.operators, std::bind_front(is_named, std::cref(name)));
}

std::vector<std::string> Dump::missed() {
  const std::lock_guard lock(mutex_);
  return missed_;
}

void Dump::collect(const std::string& name, const c10::IValue& value, Entries& entries) {
  if (value.isTensor() && value.toTensor().defined()) {
    entries.emplace_back(name, storable_copy(value.toTensor()));
  } else if (value.isScalar()) {
    const at::Scalar number = value.toScalar();
    entries.emplace_back(name, storable_copy(at::scalar_tensor(number, number.type())));
  } else if (value.isIntList()) {
    entries.emplace_back(name, at::tensor(value.toIntVector(), at::kLong));
  } else if (value.isList()) {
    size_t index = 0;
    for (const c10::IValue& item : value.toListRef())
      collect(concat(name, ".", index++), item, entries);
  }
}

void Dump::write(const c10::OperatorName& name, int device, const Entries& unordered) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(missed_, std::bind_front(is_named, std::cref(name)));
  }
  // Wide elements first, which keeps every tensor aligned.
  Entries entries = unordered;
  std::ranges::stable_sort(entries, std::greater(),
                           [](const auto& entry) { return entry.second.element_size(); });
  const std::string path = concat(folder_, "/", std::setw(8), std::setfill('0'), calls_++, ".",
                                  short_name(name), ".safetensors");
  const std::string header = header_of(name, device, entries);
  const uint64_t header_size = header.size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_size), sizeof(header_size)) << header;
  for (const auto& [key, tensor] : entries) {
    file.write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
  file.close();
  if (file) return;
  const Error error = system_error("write the operator dump " + path);
  unlink(path.c_str());
  raise(error);
}

}  // namespace npu::ops
