#include "driver/cann/abi/library.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "driver/api/choice.h"
#include "driver/cann/abi/acl.h"
#include "driver/cann/abi/hccl.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

using Names = std::vector<const char*>;

// The vendor is splitting its libraries. The first form whose first file exists is used, and the
// other files of that form where they exist.
std::vector<Names> forms_of(Library library) {
  switch (library) {
    case Library::kRuntime:
      return {{"libascendcl.so"}, {"libacl_rt.so", "libascend_dump.so"}};
    case Library::kCollectives:
      return {{"libhccl.so"}};
    case Library::kOperators:
      return {{"libopapi.so", "libnnopbase.so"},
              {"libopapi_math.so", "libopapi_nn.so", "libopapi_cv.so", "libopapi_transformer.so",
               "libnnopbase.so"}};
    case Library::kStressTests:
      return {{"libascend_ml.so"}};
  }
  return {};
}

// A file that exists and does not load is an error: another copy may be of another release.
void* open_file(const char* name) {
  for (const auto& home : homes()) {
    const auto path = home / "lib64" / name;
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) continue;
    if (void* handle = dlopen(path.c_str(), RTLD_LAZY)) return handle;
    throw framework_error(Code::kNotFound, "CANN's ", path.string(),
                          " could not be loaded: ", dlerror(),
                          ". Run `source set_env.sh` of that installation, and check that the "
                          "card's driver is installed.");
  }
  return dlopen(name, RTLD_LAZY);
}

std::vector<void*> load(Library library) {
  const std::vector<Names> forms = forms_of(library);
  std::string reason;
  for (const Names& form : forms) {
    std::vector<void*> handles;
    for (const char* name : form) {
      if (void* handle = open_file(name)) handles.push_back(handle);
      if (handles.empty()) break;
    }
    if (!handles.empty()) return handles;
    if (reason.empty()) reason = dlerror();
  }
  std::string places;
  for (const auto& home : homes()) places += (home / "lib64").string() + ", ";
  throw framework_error(Code::kNotFound, "CANN's ", forms.front().front(), " is not in ", places,
                        "or on LD_LIBRARY_PATH (", reason,
                        "). Install CANN, or set ASCEND_HOME_PATH to it.");
}

const std::vector<void*>& handles_of(Library library) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<Library, std::vector<void*>>;
  const std::lock_guard lock(mutex);
  if (!loaded.contains(library)) loaded.emplace(library, load(library));
  return loaded.at(library);
}

const char* marker_of(int code) {
  switch (code) {
    case kForceStopped:
      return "FORCE STOP. ";
    case 507053:
      return "UCE ERROR. ";
    case 507054:
      return "HBM MULTI BIT ECC ERROR. ";
    case 507055:
      return "SUSPECT MEM ERROR. ";
    case 507056:
      return "HCCS LINK ERROR. ";
    case 507057:
      return "SUSPECT REMOTE ERROR. ";
    case 507904:
      return "HCCL OP RETRY FAILED. ";
    case 507914:
      return "UB LINK ERROR. ";
    default:
      return "";
  }
}

}  // namespace

std::vector<std::filesystem::path> homes() {
  std::vector<std::filesystem::path> found;
  for (const char* name : {"ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"}) {
    const auto home = settings::text(name);
    if (home && found.empty() && !driver::is_stand_in(*home)) found.emplace_back(*home);
  }
  if (found.empty()) found = {"/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"};
  return found;
}

void* find_symbol(Library library, const char* name) {
  for (void* handle : handles_of(library)) {
    if (void* address = dlsym(handle, name)) return address;
  }
  return nullptr;
}

void* Symbol::address() const {
  if (address_.load() == nullptr) address_ = find_symbol(library_, name_);
  if (void* found = address_.load()) return found;
  char folder[PATH_MAX] = {};
  dlinfo(handles_of(library_).front(), RTLD_DI_ORIGIN, folder);
  throw framework_error(Code::kNotFound, "The CANN in ", folder, " lacks ", name_,
                        ", which belongs to ", forms_of(library_).front().front(),
                        ". It is too old or incomplete: install a newer one.");
}

Error vendor_error(Library library, const char* call, int code) {
  const char* recent = aclGetRecentErrMsg.unchecked();
  const std::string text = recent == nullptr || *recent == '\0' ? "" : concat("\n", recent);
  if (library == Library::kCollectives) {
    const char* meaning =
        HcclGetErrorString.exists() ? HcclGetErrorString.unchecked(code) : nullptr;
    return dist_error(Code::kHccl, marker_of(code), call, " failed with HCCL error ", code,
                      meaning == nullptr ? "" : concat(" (", meaning, ")"), ".", text);
  }
  const Module module = library == Library::kOperators ? Module::kOps : Module::kFramework;
  return {module, is_out_of_memory(code) ? Code::kMemory : Code::kAcl,
          concat(marker_of(code), is_out_of_memory(code) ? "NPU out of memory. " : "", call,
                 " failed with CANN error ", code, ".", text)};
}

}  // namespace npu::cann
