#include "core/generator.h"

#include <ATen/EmptyTensor.h>

#include "core/graph/capture.h"
#include "core/runtime/errors.h"

namespace npu {
namespace {

// Philox makes four numbers at a time, so offsets are multiples of four.
constexpr uint64_t kOffsetStep = 4;

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(DeviceIndex index, uint64_t seed = c10::default_rng_seed_val)
      : c10::GeneratorImpl({kNpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        position_{seed, 0} {}

  uint64_t current_seed() const override { return position_.seed; }
  void set_current_seed(uint64_t seed) override {
    if (const auto open = capture()) open->refuse("Seeding a generator");
    position_ = {seed, 0};
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return position_.seed;
  }

  uint64_t get_offset() const override { return position().offset; }
  void set_offset(uint64_t offset) override { move_to({position_.seed, offset}); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(position_)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &position(), sizeof(position_));
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    if (state.numel() != sizeof(position_)) {
      raise(framework_error(Code::kValue, "The state of an NPU generator has ", sizeof(position_),
                            " bytes, but got ", state.numel(),
                            ". Pass what torch.npu.get_rng_state() returned."));
    }
    RandomPosition restored{};
    std::memcpy(&restored, state.data(), sizeof(restored));
    move_to(restored);
  }

 private:
  std::shared_ptr<Capture> capture() const { return current_capture(device().index()); }

  // In a capture, that of the placeholder.
  RandomPosition& position() const {
    auto& self = const_cast<GeneratorImpl&>(*this);
    const auto open = capture();
    return open ? open->placeholder_for(self, position_.seed) : self.position_;
  }

  void move_to(RandomPosition target) {
    if (target.offset % kOffsetStep != 0) {
      raise(framework_error(Code::kValue, "The offset of an NPU generator must be a multiple of ",
                            kOffsetStep, ", but got ", target.offset, "."));
    }
    RandomPosition& now = position();
    const auto open = capture();
    if (open && (target.seed != now.seed || !GraphRng::are_related(target.offset, now.offset))) {
      open->refuse("Giving a generator a state from outside the capture",
                   "Set it before the replay instead.");
    }
    now = target;
  }

  GeneratorImpl* clone_impl() const override {
    if (const auto open = capture()) open->refuse("Cloning a generator");
    auto* copy = new GeneratorImpl(device().index());
    copy->position_ = position_;
    return copy;
  }

  RandomPosition position_;
};

RandomPosition take_position(const std::optional<at::Generator>& given, DeviceIndex index,
                             uint64_t step) {
  at::Generator generator = given && given->defined() ? *given : default_generator(index);
  if (generator.device().type() != kNpu) {
    raise(ops_error(Code::kParam, "Expected a 'npu' device type for generator but found '",
                    generator.device(), "'. Create it with torch.Generator('npu')."));
  }
  if (const auto open = current_capture(index);
      open && open != current_capture(generator.device().index())) {
    open->refuse("Drawing from another device's generator", "A graph uses one device.");
  }
  std::lock_guard lock(generator.mutex());
  const RandomPosition position{generator.current_seed(), generator.get_offset()};
  generator.set_offset(position.offset + step);
  return position;
}

}  // namespace

at::Generator create_generator(DeviceIndex index) {
  return at::make_generator<GeneratorImpl>(index);
}

const at::Generator& default_generator(DeviceIndex index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (DeviceIndex each = 0; each < kMaxDevices; ++each) {
      // Not by seed(), since the first use may come in a capture.
      all->push_back(
          at::make_generator<GeneratorImpl>(each, c10::detail::getNonDeterministicRandom()));
    }
    return all;
  }();
  return generators.at(index);
}

RandomPosition draw_position(const std::optional<at::Generator>& given, DeviceIndex index) {
  return take_position(given, index, kOffsetStep);
}

RandomPosition next_position(const std::optional<at::Generator>& given, DeviceIndex index) {
  return take_position(given, index, 0);
}

}  // namespace npu
