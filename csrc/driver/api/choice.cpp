#include "driver/api/choice.h"

#include <optional>

#include "util/error.h"
#include "util/settings.h"

namespace npu::driver {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> find_ascend_sign(const fs::path& root) {
  // CANN's set_env.sh sets both homes, so the second shows an installation that a stand-in hides.
  const auto home = settings::text("ASCEND_HOME_PATH");
  const char* const home_sign =
      home && is_stand_in(*home) ? "ASCEND_TOOLKIT_HOME" : "ASCEND_HOME_PATH";
  for (const char* name : {home_sign, "ASCEND_VISIBLE_DEVICES", "RANK_TABLE_FILE"}) {
    if (settings::text(name)) return concat(name, " is set");
  }
  for (const fs::path start :
       {"dev/davinci", "usr/local/Ascend/cann", "usr/local/Ascend/ascend-toolkit"}) {
    std::error_code unreadable;
    for (const auto& entry : fs::directory_iterator(root / start.parent_path(), unreadable)) {
      if (entry.path().filename().native().starts_with(start.filename().native()))
        return concat(entry.path().native(), " exists");
    }
  }
  return std::nullopt;
}

}  // namespace

Choice choose(const fs::path& root) {
  const std::string setting = settings::text("TORCH_NPU_DRIVER").value_or("auto");
  const std::string wanted = settings::lowered(setting);
  if (wanted == "host") return {"host", ""};
  if (wanted != "auto" && wanted != "cann") {
    throw framework_error(Code::kValue, "TORCH_NPU_DRIVER='", setting,
                          "' is not valid. Set it to auto, cann or host.");
  }
  if (const auto sign = wanted == "cann" ? "TORCH_NPU_DRIVER is cann" : find_ascend_sign(root)) {
    return {"cann", concat("The cann driver was chosen because ", *sign,
                           ". Set TORCH_NPU_DRIVER=host to run on this machine's CPU instead.")};
  }
  return {"host",
          "torch_npu: no Ascend card was found, so `npu` runs on this machine's CPU (the host "
          "driver). Set TORCH_NPU_DRIVER=host to hide this line.\n"};
}

}  // namespace npu::driver
