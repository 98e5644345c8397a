// Settings that apply to every operator of the process. A driver overrides those that it has.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "util/error.h"

namespace npu::driver {

// The vendor's runtime reads the file itself. The other fields say what the file holds.
struct DumpRequest {
  std::string config_file;
  std::string folder;
  bool inputs;
  bool outputs;
  std::vector<std::string> operators;      // Empty for all.
  std::vector<std::string> other_options;  // The names of what else it holds.
};

class OperatorControls {
 public:
  virtual ~OperatorControls() = default;

  // When the runtime starts, before any device is opened: the time to read settings.
  virtual void start() {}

  // Called in this order, with all streams idle. set_dump() may be repeated.
  virtual void init_dump() { throw unsupported("Operator dump"); }
  virtual void set_dump(const DumpRequest&) { throw unsupported("Operator dump"); }
  virtual void finalize_dump() { throw unsupported("Operator dump"); }

  // An operator that runs for longer fails. Zero lifts the limit.
  virtual void set_timeout(std::chrono::milliseconds) { throw unsupported("An operator timeout"); }

  // Before any device is opened. From then on an overflow gives the largest finite value, an
  // invalid operation gives zero, and both set a flag of the device that stays until it is cleared.
  virtual void saturate() { throw unsupported("Saturating arithmetic"); }
  virtual bool has_overflowed(int /*device*/) { throw unsupported("The overflow flag"); }
  virtual void clear_overflow(int /*device*/) { throw unsupported("The overflow flag"); }
};

}  // namespace npu::driver
