#include "util/os.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

namespace npu::test {

// The first files of two new file systems have one inode number.
TEST(files_with_one_inode_number_get_mappings_of_their_own) {
  std::vector<std::shared_ptr<const Mapping>> mappings;
  for (const size_t size : {1 << 16, 1 << 17}) {
    char folder[] = "/tmp/npu-test-XXXXXX";
    check(mkdtemp(folder) != nullptr);
    const bool is_mounted = mount("none", folder, "tmpfs", 0, "") == 0;
    check(is_mounted || getenv("CI") == nullptr);
    const std::string path = concat(folder, "/file");
    const Fd file(open(path.c_str(), O_RDWR | O_CREAT, S_IRUSR | S_IWUSR), "create a file");
    check(ftruncate(file.get(), static_cast<off_t>(size)) == 0 && unlink(path.c_str()) == 0);
    check((!is_mounted || umount2(folder, MNT_DETACH) == 0) && rmdir(folder) == 0);
    check(mappings.emplace_back(Mapping::of(file, Mapping::kReadWrite))->size() == size);
    check(Mapping::of(file, Mapping::kReadWrite) == mappings.back());
  }
}

}  // namespace npu::test
