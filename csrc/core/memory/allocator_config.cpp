#include "core/memory/allocator_config.h"

#include <c10/core/AllocatorConfig.h>

#include <bit>
#include <charconv>
#include <list>
#include <map>

#include "core/runtime/errors.h"
#include "util/round_up.h"
#include "util/settings.h"

namespace npu {
namespace {

// Thrown by what reads a value. Whoever catches it knows the key and where it came from.
struct Expected {
  std::string what;
};

template <typename Number>
std::optional<Number> parsed_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

size_t read_mebibytes(std::string_view value, size_t lowest) {
  constexpr size_t kHighest = size_t{1} << 32;
  const auto number = parsed_number<size_t>(value);
  if (!number || *number < lowest) throw Expected{concat("a whole number of MiB from ", lowest)};
  return std::min(*number, kHighest) << 20;
}

bool read_switch(std::string_view value) {
  if (value == "true" || value == "1") return true;
  if (value == "false" || value == "0") return false;
  throw Expected{"True or False"};
}

// Splits at the commas outside brackets, and then each part at its first colon.
std::vector<std::pair<std::string, std::string>> split_options(std::string_view text) {
  std::vector<std::pair<std::string, std::string>> options;
  for (size_t start = 0, end = 0; start < text.size(); start = ++end) {
    for (int depth = 0; end < text.size() && (depth > 0 || text[end] != ','); ++end) {
      depth += (text[end] == '[') - (text[end] == ']');
    }
    const std::string_view part = text.substr(start, end - start);
    const size_t colon = part.find(':');
    if (part.empty()) continue;
    options.emplace_back(part.substr(0, colon), colon == part.npos ? "" : part.substr(colon + 1));
  }
  return options;
}

size_t interval_of(size_t bytes) {
  const size_t mebibytes = std::max<size_t>(bytes >> 20, 1);
  return std::min<size_t>(std::bit_width(mebibytes), AllocatorConfig::Divisions().size()) - 1;
}

// As PyTorch reads it: an entry holds from its size to twice that, and the first also below.
AllocatorConfig::Divisions read_divisions(std::string_view value) {
  const Expected expected{"a power of two, or a list of them by size in MiB such as [256:1,>:8]"};
  const auto read_power = [&](std::string_view text) {
    const auto number = parsed_number<uint32_t>(text);
    if (!number || std::popcount(*number) > 1) throw expected;
    return size_t{*number};
  };
  AllocatorConfig::Divisions divisions{};
  if (!value.starts_with('[') || !value.ends_with(']')) {
    divisions.fill(read_power(value));
    return divisions;
  }
  auto rest = divisions.begin();
  for (const auto& [size, count] : split_options(value.substr(1, value.size() - 2))) {
    const auto end =
        size == ">" ? divisions.end() : divisions.begin() + interval_of(read_power(size) << 20) + 1;
    if (end <= rest) throw Expected{"a list whose sizes ascend, such as [256:1,512:2,>:8]"};
    std::fill(size == ">" || rest == divisions.begin() ? rest : end - 1, end, read_power(count));
    rest = end;
  }
  return divisions;
}

using OptionReader = void (*)(AllocatorConfig&, std::string_view);

template <bool AllocatorConfig::* field>
void set_switch(AllocatorConfig& config, std::string_view value) {
  config.*field = read_switch(value);
}

template <size_t AllocatorConfig::* field, size_t lowest>
void set_size(AllocatorConfig& config, std::string_view value) {
  config.*field = read_mebibytes(value, lowest);
}

void check_switch(AllocatorConfig&, std::string_view value) {
  read_switch(value);
}

const std::map<std::string, OptionReader>& option_readers() {
  using Config = AllocatorConfig;
  static const auto& readers = *new std::map<std::string, OptionReader>{
      {"expandable_segments", set_switch<&Config::expandable_segments>},
      {"large_segment_size_mb",
       [](Config& config, std::string_view value) {
         config.piece_size = config.large_segment_size = read_mebibytes(value, 11);
       }},
      {"segment_size_mb", set_size<&Config::piece_size, 2>},
      {"max_split_size_mb", set_size<&Config::max_split_size, 20>},
      {"max_non_split_rounding_mb", set_size<&Config::max_non_split_rounding, 20>},
      {"roundup_power2_divisions",
       [](Config& config, std::string_view value) { config.divisions = read_divisions(value); }},
      {"garbage_collection_threshold",
       [](Config& config, std::string_view value) {
         const double share = parsed_number<double>(value).value_or(0);
         if (!(share > 0 && share < 1)) throw Expected{"a number above 0 and below 1"};
         config.garbage_collection_threshold = share;
       }},
      {"per_process_memory_fraction",
       [](Config& config, std::string_view value) {
         const double share = parsed_number<double>(value).value_or(-1);
         if (!(share >= 0 && share <= 1)) throw Expected{"a number from 0 to 1"};
         config.memory_fraction = share;
       }},
      {"multi_stream_lazy_reclaim", set_switch<&Config::reclaims_lazily>},
      {"throw_on_npumalloc_oom", set_switch<&Config::rejects_over_limit>},
      {"pinned_use_background_threads", set_switch<&Config::pinned_use_background_threads>},
      {"pinned_max_round_threshold_mb", set_size<&Config::pinned_max_round_threshold, 0>},
      {"pinned_max_cached_size_mb", set_size<&Config::pinned_max_cached_size, 0>},
      // Hints for a card's speed, which are checked and have no effect.
      {"base_addr_aligned_kb",
       [](Config&, std::string_view value) {
         if (parsed_number<size_t>(value).value_or(SIZE_MAX) > 16) {
           throw Expected{"a whole number from 0 to 16"};
         }
       }},
      {"page_size",
       [](Config&, std::string_view value) {
         if (value != "1g") throw Expected{"only 1g"};
       }},
      {"release_lock_on_npumalloc", check_switch},
      {"pin_memory_expandable_segments", check_switch},
      {"pinned_mem_register", check_switch},
  };
  return readers;
}

std::string option_names() {
  std::string names;
  for (const auto& [name, reader] : option_readers()) names += (names.empty() ? "" : ", ") + name;
  return names;
}

AllocatorConfig with_options(AllocatorConfig config, const char* origin, const std::string& text) {
  const auto refusal = [&](const auto&... reason) {
    return framework_error(Code::kValue, origin, "='", text, "' is not valid: ", reason..., ".");
  };
  // As in PyTorch, these three last only until the next text, and the others until they are named.
  config.max_split_size = SIZE_MAX;
  config.garbage_collection_threshold = 0;
  config.divisions = {};
  config.text = text;

  std::string plain = settings::lowered(text);
  std::erase_if(plain, [](uint8_t letter) { return std::isspace(letter); });
  for (const auto& [key, value] : split_options(plain)) {
    const auto reader = option_readers().find(key);
    if (reader == option_readers().end()) {
      throw refusal("there is no option '", key,
                    "'. Write key:value pairs between commas, with keys from ", option_names());
    }
    try {
      reader->second(config, value);
    } catch (const Expected& expected) {
      throw refusal(key, " takes ", expected.what, ", and got '", value, "'");
    }
  }
  if (config.expandable_segments &&
      (config.max_split_size != SIZE_MAX || config.garbage_collection_threshold > 0)) {
    throw refusal("max_split_size_mb and garbage_collection_threshold need ",
                  "expandable_segments:False");
  }
  if (config.max_split_size < config.large_segment_size) {
    throw refusal("max_split_size_mb must be at least large_segment_size_mb, which is ",
                  config.large_segment_size >> 20);
  }
  return config;
}

AllocatorConfig config_from_environment() {
  constexpr const char *kOurs = "PYTORCH_NPU_ALLOC_CONF", *kGeneric = "PYTORCH_ALLOC_CONF";
  if (settings::text(kOurs) && settings::text(kGeneric)) {
    throw framework_error(Code::kValue, "Both ", kOurs, " and ", kGeneric,
                          " are set. Unset one of them.");
  }
  AllocatorConfig config;
  config.is_caching = !settings::flag("PYTORCH_NO_NPU_MEMORY_CACHING").value_or(false);
  config.oom_snapshot = static_cast<AllocatorConfig::OomSnapshot>(
      settings::integer("OOM_SNAPSHOT_ENABLE", 0, 2).value_or(0));
  const char* name = settings::text(kGeneric) ? kGeneric : kOurs;
  return with_options(config, name, settings::text(name).value_or(""));
}

std::mutex config_mutex;
std::atomic<const AllocatorConfig*> current_config{nullptr};

// Keeps each distinct config for ever, so that readers need no lock. Needs the mutex.
const AllocatorConfig& publish_config(const AllocatorConfig& config) {
  static auto& known = *new std::list<AllocatorConfig>;
  const auto same = std::ranges::find(known, config);
  current_config = same == known.end() ? &known.emplace_back(config) : &*same;
  return *current_config;
}

}  // namespace

size_t AllocatorConfig::rounded(size_t bytes) const {
  using c10::CachingAllocator::kMinBlockSize;
  const size_t count = divisions[interval_of(bytes)];
  if (count <= 1) return round_up(bytes, kMinBlockSize);
  return round_up(bytes, std::max(std::bit_floor(bytes) / count, kMinBlockSize));
}

const AllocatorConfig& allocator_config() {
  if (const AllocatorConfig* config = current_config.load()) return *config;
  std::lock_guard lock(config_mutex);
  if (const AllocatorConfig* config = current_config.load()) return *config;
  return publish_config(with_torch_errors(config_from_environment));
}

void set_allocator_settings(const std::string& text) {
  allocator_config();
  std::lock_guard lock(config_mutex);
  publish_config(
      with_torch_errors([&] { return with_options(*current_config, "settings", text); }));
}

void follow_torch_allocator_settings() {
  using Torch = c10::CachingAllocator::AcceleratorAllocatorConfig;
  // Not registerDeviceConfigParserHook: it refuses the keys that a CUDA build has registered too.
  Torch::getConfigParserHook() = set_allocator_settings;
  for (const auto& [name, reader] : option_readers()) Torch::getMutableKeys().insert(name);
}

}  // namespace npu
