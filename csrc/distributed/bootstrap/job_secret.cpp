#include "distributed/bootstrap/job_secret.h"

#include <sys/stat.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "util/error.h"
#include "util/files.h"
#include "util/settings.h"

namespace npu::hccl {
namespace {

// Decided from the environment, since a stranger could answer through the store. Another store may
// be shared with processes that this torchrun did not start.
bool is_store_of_lone_agent(const c10d::Store& root) {
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(&root);
  const auto size = settings::text("WORLD_SIZE");
  return tcp != nullptr && settings::text("MASTER_PORT") == concat(tcp->getPort()) && size &&
         settings::text("LOCAL_WORLD_SIZE") == size;
}

// torchrun makes <private folder of the run>/<attempt>/<local rank>/ for each worker's error file.
std::string read_attempt_secret() {
  const Path error_file = settings::text("TORCHELASTIC_ERROR_FILE").value_or("");
  const Path attempt = error_file.parent_path().parent_path();
  struct stat run{};
  if (!attempt.filename().string().starts_with("attempt_") ||
      lstat(attempt.parent_path().c_str(), &run) != 0 || !S_ISDIR(run.st_mode) ||
      run.st_uid != geteuid() || (run.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return "";
  }
  const Path file = attempt / ".torch_npu-secret";
  try {
    write_whole(file, random_token() + random_token(), IfExists::kKeep);
  } catch (const Error& error) {
    TORCH_WARN_ONCE("Set TORCH_NPU_JOB_SECRET to protect this job's store. ", error.message());
  }
  return read_whole(file).value_or("");
}

}  // namespace

std::string job_secret(const c10::intrusive_ptr<c10d::Store>& store) {
  std::string secret = settings::text("TORCH_NPU_JOB_SECRET").value_or("");
  if (secret.empty() && is_store_of_lone_agent(*root_store(store))) {
    // Read once, so that a job outlasts the cleaning of its log folder.
    static const auto& shared = *new std::string(read_attempt_secret());
    secret = shared;
  }
  return secret;
}

c10::intrusive_ptr<AuthenticatedStore> with_job_secret(c10::intrusive_ptr<c10d::Store> store) {
  std::string secret = job_secret(store);
  return c10::make_intrusive<AuthenticatedStore>(std::move(store), std::move(secret));
}

}  // namespace npu::hccl
