#include "driver/host/runtime/arena.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "check.h"

namespace npu::test {

TEST(a_buffer_moves_to_huge_pages_at_its_second_use_and_all_of_them_come_back) {
  constexpr size_t kPage = host::Arena::kGranularity;
  host::Arena arena(8 * kPage);
  const auto resident = [&] {
    struct stat status{};
    check(fstat(arena.file().get(), &status) == 0);
    return static_cast<size_t>(status.st_blocks) * 512;
  };
  auto* probe = static_cast<char*>(arena.allocate(kPage));
  *probe = 1;
  const bool can_collapse = madvise(probe, kPage, /*MADV_COLLAPSE*/ 25) == 0;
  arena.unmap(probe);
  arena.release(probe);

  int collapses = 0;  // The kernel may be short of huge pages now and then.
  for (int life = 0; life < 8; ++life) {
    const size_t bytes = kPage + kPage / 2;  // Its second half of a page must stay as it is.
    auto* data = static_cast<char*>(arena.allocate(bytes));
    data[5] = 7, data[kPage + 5] = 9;
    const size_t before = resident();
    const driver::Operation in_place{.inputs = {{data, bytes}}, .outputs = {{data, bytes}}};
    arena.note_use(in_place);
    check(resident() == before);
    arena.note_use(in_place);
    check(data[5] == 7 && data[kPage + 5] == 9);
    check(resident() == before || resident() == kPage + before / 2);
    collapses += resident() >= kPage;
    arena.unmap(data);
    arena.release(data);
    check(before > kPage || resident() == 0);
  }
  check(collapses >= 2 || !can_collapse);
}

}  // namespace npu::test
