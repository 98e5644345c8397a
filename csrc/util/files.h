// Files that only this user can read, and that appear whole. Errors are thrown as npu::Error.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace npu {

using Path = std::filesystem::path;

// <parent>/torch_npu-<uid>/<name>, created if need be. Others can write to `parent`, so a link or
// another user's folder in its place is refused.
Path private_folder(const Path& parent, const char* name);
Path temporary_directory();
// For a folder that the user has chosen.
void create_folders(const Path& folder);

enum class IfExists { kReplace, kKeep };
// False if an existing file was kept.
bool write_whole(const Path& file, std::string_view content,
                 IfExists if_exists = IfExists::kReplace);
std::optional<std::string> read_whole(const Path& file);

}  // namespace npu
