#include "driver/cann/hccl/rank_table.h"

#include <charconv>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "util/error.h"
#include "util/printable.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

constexpr size_t kLargestTable = 64 << 20;
constexpr int kDeepestTable = 64;

using Json = nlohmann::json;

template <typename... Parts>
void require(bool holds, const Parts&... problem) {
  if (!holds) throw dist_error(Code::kValue, printable(concat(problem...)));
}

Json parse_json(const std::string& text) try {
  return Json::parse(text);
} catch (const Json::exception& error) {
  throw dist_error(Code::kValue,
                   "Malformed JSON: ", printable(std::string(error.what()).substr(0, 500)));
}

// HCCL takes numbers only as text.
void quote_numbers(Json& value, int depth) {
  require(depth <= kDeepestTable, "It is nested more than ", kDeepestTable, " deep.");
  if (value.is_number()) value = value.dump();
  if (!value.is_structured()) return;
  for (Json& part : value) quote_numbers(part, depth + 1);
}

// `where` is the path to `parent`. What is missing or null is `fallback`.
const Json& field(const Json& parent, const std::string& where, const char* name,
                  const Json& fallback) {
  const auto found = parent.find(name);
  if (found == parent.end() || found->is_null()) return fallback;
  require(found->type() == fallback.type(), where, name, " must be ",
          fallback.is_array() ? "a list." : "a text or a number.");
  return *found;
}

std::string text_in(const Json& parent, const std::string& where, const char* name,
                    const char* fallback = "") {
  return field(parent, where, name, fallback);
}

const Json& list_in(const Json& parent, const std::string& where, const char* name) {
  static const Json& empty = *new Json(Json::value_t::array);
  return field(parent, where, name, empty);
}

int number_in(const Json& parent, const std::string& where, const char* name) {
  const std::string text = text_in(parent, where, name);
  int number = -1;
  const char* end = text.data() + text.size();
  require(!text.empty(), where, name, " is missing.");
  require(std::from_chars(text.data(), end, number).ptr == end && number >= 0, where, name,
          " must be a whole number, but is '", text, "'.");
  return number;
}

void check_table(const Json& table, int world_size) {
  const Json& servers = list_in(table, "", "server_list");
  const std::string status = text_in(table, "", "status", "completed");
  const std::string version = text_in(table, "", "version");
  const std::string count = text_in(table, "", "server_count");
  require(status == "completed", "status must be 'completed', but is '", status, "'.");
  require(version.starts_with("1."), "version must be 1.0 or 1.2, but is '", version, "'.");
  require(!servers.empty(), "server_list is missing or empty.");
  require(count.empty() || number_in(table, "", "server_count") == std::ssize(servers),
          "server_count is ", count, ", but server_list has ", servers.size(), " entries.");
  const bool is_one_pod = version == "1.2" && list_in(table, "", "super_pod_list").size() <= 1;
  std::set<std::string> server_ids;
  std::set<int> ranks;
  for (size_t s = 0; s < servers.size(); ++s) {
    const std::string server = concat("server_list[", s, "]");
    const std::string id = text_in(servers[s], server + ".", "server_id");
    const Json& devices = list_in(servers[s], server + ".", "device");
    require(!id.empty(), server, ".server_id is missing.");
    require(server_ids.insert(id).second, server, ".server_id repeats '", id, "'.");
    require(!devices.empty(), server, ".device is missing or empty.");
    std::set<int> device_ids, own_ranks;
    for (size_t d = 0; d < devices.size(); ++d) {
      const std::string entry = concat(server, ".device[", d, "]");
      const int rank = number_in(devices[d], entry + ".", "rank_id");
      const int device_id = number_in(devices[d], entry + ".", "device_id");
      const std::string device_ip = text_in(devices[d], entry + ".", "device_ip");
      require(device_ids.insert(device_id).second, entry, ".device_id repeats ", device_id, ".");
      require(ranks.insert(rank).second, entry, ".rank_id repeats ", rank, ".");
      require(rank < world_size, entry, ".rank_id is ", rank, ", but the job has ", world_size,
              " ranks.");
      require(servers.size() == 1 || is_one_pod || !device_ip.empty(), entry,
              ".device_ip is needed with several servers, unless they form one super pod.");
      own_ranks.insert(rank);
    }
    require(*own_ranks.rbegin() - *own_ranks.begin() + 1 == std::ssize(own_ranks), server,
            " must have consecutive ranks.");
  }
  require(std::ssize(ranks) == world_size, "server_list has ", ranks.size(),
          " ranks, but the job has ", world_size, ".");
}

}  // namespace

std::optional<std::string> read_rank_table(int world_size) {
  const auto path = settings::text("RANK_TABLE_FILE");
  if (!path) return std::nullopt;
  std::error_code problem;
  const size_t size = std::filesystem::file_size(*path, problem);
  if (problem == std::errc::no_such_file_or_directory) {
    std::fputs(printable(concat("torch_npu: RANK_TABLE_FILE=", *path,
                                " does not exist, so the ranks negotiate.\n"),
                         true)
                   .c_str(),
               stderr);
    return std::nullopt;
  }
  try {
    require(!problem, problem.message(), ".");
    require(size <= kLargestTable, "It is larger than ", kLargestTable >> 20, " MiB.");
    std::string text(size, '\0');
    require(std::ifstream(*path).read(text.data(), size).good(), "It cannot be read.");
    require(!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff"),
            "It is in UTF-16. Save it as UTF-8.");
    Json table = parse_json(text);
    quote_numbers(table, 0);
    check_table(table, world_size);
    return table.dump(2);
  } catch (const Error& error) {
    throw dist_error(Code::kValue, "The rank table ", printable(*path),
                     " (RANK_TABLE_FILE) is not valid: ", error.message());
  }
}

}  // namespace npu::cann
