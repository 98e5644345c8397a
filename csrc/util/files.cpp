#include "util/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "util/error.h"
#include "util/os.h"
#include "util/settings.h"

namespace npu {
namespace {

void make_own_folder(const Path& folder) {
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    throw system_error("create " + folder.string());
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw framework_error(Code::kPermission, folder.string(),
                          " is a link, belongs to someone else ",
                          "or is open to others. Remove it, or set TMPDIR.");
  }
}

}  // namespace

Path private_folder(const Path& parent, const char* name) {
  const Path root = parent / concat("torch_npu-", geteuid());
  make_own_folder(root);
  make_own_folder(root / name);
  return root / name;
}

Path temporary_directory() {
  return settings::text("TMPDIR").value_or("/tmp");
}

void create_folders(const Path& folder) {
  Path made;
  for (const Path& part : folder) {
    made /= part;
    if (mkdir(made.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      throw system_error("create " + made.string());
  }
}

bool write_whole(const Path& file, std::string_view content, IfExists if_exists) {
  std::string draft = file.parent_path() / ".draft-XXXXXX";
  const std::string action = "write " + file.string();
  const Fd output(mkostemp(draft.data(), O_CLOEXEC), action.c_str());
  bool is_good = true;
  while (is_good && !content.empty()) {
    const ssize_t written = write(output.get(), content.data(), content.size());
    is_good = written > 0 || errno == EINTR;
    content.remove_prefix(std::max<ssize_t>(written, 0));
  }
  const auto place = if_exists == IfExists::kKeep ? link : rename;
  is_good = is_good && place(draft.c_str(), file.c_str()) == 0;
  const int cause = errno;
  unlink(draft.c_str());
  errno = cause;
  if (!is_good && cause != EEXIST) throw system_error(action);
  return is_good;
}

std::optional<std::string> read_whole(const Path& file) {
  std::ifstream input(file);
  std::ostringstream content;
  if (!input || !(content << input.rdbuf())) return std::nullopt;
  return std::move(content).str();
}

}  // namespace npu
