#include "driver/cann/rank_table.h"

#include <charconv>
#include <filesystem>
#include <fstream>
#include <set>

#include "driver/archive.h"
#include "driver/error.h"
#include "driver/printable.h"
#include "driver/settings.h"

namespace npu::cann {
namespace {

constexpr size_t kLargestTable = 64 << 20;

struct TableDevice {
  std::string device_id, rank_id, device_ip;
  NPU_FIELDS(device_id, rank_id, device_ip)
};

struct TableServer {
  std::string server_id;
  std::vector<TableDevice> device;
  NPU_FIELDS(server_id, device)
};

struct TablePod {
  std::string super_pod_id;
  NPU_FIELDS(super_pod_id)
};

struct Table {
  std::string status = "completed", version, server_count;
  std::vector<TableServer> server_list;
  std::vector<TablePod> super_pod_list;
  NPU_FIELDS(status, version, server_count, server_list, super_pod_list)
};

std::string with_numbers_quoted(std::string_view json) {
  if (json.starts_with("\xef\xbb\xbf")) json.remove_prefix(3);
  std::string text;
  for (size_t end = 0; !json.empty(); json.remove_prefix(std::min(end, json.size()))) {
    if (json[0] == '-' || std::isdigit(static_cast<uint8_t>(json[0]))) {
      end = json.find_first_not_of("0123456789.+-eE");
      text += concat('"', json.substr(0, end), '"');
      continue;
    }
    end = 1;
    if (json[0] == '"') {
      while (end < json.size() && json[end] != '"') end += json[end] == '\\' ? 2 : 1;
      ++end;
    }
    if (json[0] != '\r') text += json.substr(0, end);
  }
  return text;
}

template <typename... Parts>
void require(bool holds, const Parts&... problem) {
  if (!holds) throw dist_error(Code::kValue, printable(concat(problem...)));
}

int number_in(const std::string& text, const std::string& entry) {
  int number = -1;
  const char* end = text.data() + text.size();
  require(!text.empty(), entry, " is missing.");
  require(std::from_chars(text.data(), end, number).ptr == end && number >= 0, entry,
          " must be a whole number, but is '", text, "'.");
  return number;
}

void check_table(const Table& table, int world_size) {
  const auto& servers = table.server_list;
  require(table.status == "completed", "status must be 'completed', but is '", table.status, "'.");
  require(table.version.starts_with("1."), "version must be 1.0 or 1.2, but is '", table.version,
          "'.");
  require(!servers.empty(), "server_list is missing or empty.");
  require(table.server_count.empty() ||
              number_in(table.server_count, "server_count") == std::ssize(servers),
          "server_count is ", table.server_count, ", but server_list has ", servers.size(),
          " entries.");
  const bool is_one_pod = table.version == "1.2" && table.super_pod_list.size() <= 1;
  std::set<std::string> server_ids;
  std::set<int> ranks;
  for (size_t s = 0; s < servers.size(); ++s) {
    const std::string server = concat("server_list[", s, "]");
    require(!servers[s].server_id.empty(), server, ".server_id is missing.");
    require(server_ids.insert(servers[s].server_id).second, server, ".server_id repeats '",
            servers[s].server_id, "'.");
    require(!servers[s].device.empty(), server, ".device is missing or empty.");
    std::set<int> devices, own_ranks;
    for (size_t d = 0; d < servers[s].device.size(); ++d) {
      const auto& [device_id, rank_id, device_ip] = servers[s].device[d];
      const std::string entry = concat(server, ".device[", d, "]");
      const int rank = number_in(rank_id, entry + ".rank_id");
      require(devices.insert(number_in(device_id, entry + ".device_id")).second, entry,
              ".device_id repeats ", device_id, ".");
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
    text = with_numbers_quoted(text);
    check_table(parse<Table>(text), world_size);
    return text;
  } catch (const Error& error) {
    throw dist_error(Code::kValue, "The rank table ", printable(*path),
                     " (RANK_TABLE_FILE) is not valid: ", error.message());
  }
}

}  // namespace npu::cann
