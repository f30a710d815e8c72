#include "cdna/machine.hpp"

#include <cstring>

#include "hip/tuning.hpp"
#include "rowgrad/detail/select.hpp"
#include "simulator/heap.hpp"

namespace rowgrad::cdna {
namespace {

using detail::join;

// One compute unit that a few waves keep busy, so that in a small batch each wave takes as much as
// it would in a large one.
detail::gpu::Device small_device(const std::string& architecture) {
  detail::gpu::Tuning tuning = detail::gpu::tuning_for(architecture, detail::hip::tuning_table);
  tuning.busy_waves = 1;
  tuning.most_blocks = 1 << 16;
  return {architecture, lanes, 1, tuning};
}

// The action also counts the instruction, each time that it runs.
Action make_action(const Instruction& instruction) {
  const std::string& name = instruction.name;
  const auto starts = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  Action action = starts("v_")                        ? vector_action(instruction)
                  : starts("s_") && !starts("s_load") ? scalar_action(instruction)
                                                      : memory_action(instruction);
  if (!action) throw Unmodelled(join("'", instruction.text, "' has no model"));
  if (starts("s_nop") || starts("s_waitcnt")) return action;
  int64_t Counts::*const count =
      starts("v_") ? &Counts::vector : (starts("s_") ? &Counts::scalar : &Counts::memory);
  return [=, goes_to_memory = count == &Counts::memory && !starts("ds_")](Wave& wave) {
    ++(wave.counts.*count);
    if (goes_to_memory) wave.arrivals.push_back(wave.counts.stalls + 1);
    action(wave);
  };
}

// The kernel, then the runtime's hidden arguments, and at the end its dispatch packet.
class Arguments {
 public:
  static constexpr int packet_bytes = 64;

  Arguments(const simulator::Launch& launch, const void* kernel)
      : bytes_(launch.argument_bytes + 512) {
    std::memcpy(bytes_.data(), kernel, launch.argument_bytes);
    const int64_t hidden = detail::round_up<int64_t>(launch.argument_bytes, 8);
    const int64_t packet = detail::count_of(bytes_) - packet_bytes;
    put<uint32_t>(hidden, launch.blocks);
    put<uint16_t>(hidden + 12, launch.threads);
    put<uint16_t>(packet + 4, launch.threads);
    put<uint32_t>(packet + 12, launch.blocks * launch.threads);
  }

  // Registers start as garbage, but for those that the program asks for.
  Wave start(const Program& program, int64_t block, int first_thread) const {
    Wave wave{{bytes_.data(), detail::count_of(bytes_)}};
    wave.scalars.fill(0x01010101 * simulator::garbage);
    for (auto& values : wave.vectors) values.fill(0x01010101 * simulator::garbage);
    wave.set({Operand::scalar, exec, 2}, ~uint64_t{0});
    const auto asks = [&](const char* name) {
      const auto found = program.directives.find(join("user_sgpr_", name));
      return found != program.directives.end() && found->second != 0;
    };
    uint64_t next = asks("private_segment_buffer") ? 4 : 0;
    for (const auto& [name, address] : {std::pair{"dispatch_ptr", &*(bytes_.end() - packet_bytes)},
                                        {"queue_ptr", nullptr},
                                        {"kernarg_segment_ptr", bytes_.data()}}) {
      if (!asks(name)) continue;
      wave.set({Operand::scalar, next, 2}, reinterpret_cast<uintptr_t>(address));
      next += 2;
    }
    wave.scalars[program.directives.at("user_sgpr_count")] = static_cast<uint32_t>(block);
    for (int lane = 0; lane < lanes; ++lane) wave.vectors[0][lane] = first_thread + lane;
    return wave;
  }

 private:
  template <class T>
  void put(int64_t offset, int64_t value) {
    const auto narrow = static_cast<T>(value);
    std::memcpy(&bytes_[offset], &narrow, sizeof narrow);
  }

  std::vector<std::byte> bytes_;
};

// Runs a wave up to a barrier, or to its end.
void advance(Wave& wave, const Program& program, std::vector<Action>& actions) {
  for (wave.state = Wave::running; wave.state == Wave::running;) {
    const size_t index = wave.next++;
    if (!actions.at(index)) actions[index] = make_action(program.instructions[index]);
    try {
      actions[index](wave);
    } catch (const Error& error) {
      throw Error(ErrorKind::device,
                  join("'", program.instructions[index].text, "': ", error.what()));
    }
  }
}

}  // namespace

Machine::Machine(const Assembly& assembly, const std::string& architecture)
    : assembly_(assembly), runtime_(small_device(architecture)) {
  runtime_.machine = [this](const simulator::Launch& launch, const void* kernel) {
    run(launch, kernel);
  };
  detail::add_kernel({"cdna_shared", "cdna", "debug", "the shared kernels' assembly", &shared_});
  detail::add_kernel({"cdna_tuned", "cdna", "debug", "the tuned kernels' assembly", &tuned_});
}

void Machine::run(const simulator::Launch& launch, const void* kernel) {
  constexpr int simds = 4;
  const Program& program = assembly_.find(*launch.type);
  std::vector<Action>& actions = actions_[&program];
  actions.resize(program.instructions.size());
  const Arguments arguments(launch, kernel);
  LaunchCounts launched{launch.name, simds * program.occupancy, {}};
  for (int64_t block = 0; block < launch.blocks; ++block) {
    std::vector<std::byte> shared(program.directives.at("group_segment_fixed_size"),
                                  std::byte{simulator::garbage});
    std::vector<Wave> waves;
    for (int thread = 0; thread < launch.threads; thread += lanes) {
      waves.push_back(arguments.start(program, block, thread));
      waves.back().shared = {shared.data(), detail::count_of(shared)};
    }
    for (bool waits = true; std::exchange(waits, false);) {
      for (Wave& wave : waves) {
        if (wave.state != Wave::ended) advance(wave, program, actions);
        waits |= wave.state == Wave::at_barrier;
      }
    }
    for (const Wave& wave : waves) launched.counts += wave.counts;
  }
  launches_.push_back(launched);
}

}  // namespace rowgrad::cdna
