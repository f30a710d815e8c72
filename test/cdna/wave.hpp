// One wave of a CDNA GPU, which executes a Program on the lane simulator's memory. The meanings of
// the instructions are those of chapter 12 of AMD's ISA manuals.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "cdna/assembly.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad::cdna {

inline constexpr int lanes = 64;

struct Counts {
  int64_t vector = 0;
  int64_t scalar = 0;  // with branches and scalar loads, but not waits or no-ops
  int64_t memory = 0;  // with those of the LDS unit
  // How often the wave would stall for memory, if every access took equally long and nothing else
  // took any time.
  int64_t stalls = 0;

  void operator+=(const Counts& other) {
    vector += other.vector;
    scalar += other.scalar;
    memory += other.memory;
    stalls += other.stalls;
  }
};

struct Wave {
  enum State : uint8_t { running, at_barrier, ended };

  Span<const std::byte> arguments{};  // which it may read beside the device's memory
  Span<std::byte> shared{};

  State state = running;
  size_t next = 0;
  bool scc = false;
  std::array<uint32_t, 128> scalars{};
  std::vector<std::array<uint32_t, lanes>> vectors{256};
  Counts counts{};
  std::deque<int64_t> arrivals{};  // for each access under way, the stalls after which it is done

  uint64_t mask(int first) const { return scalars[first] | uint64_t{scalars[first + 1]} << 32; }
  bool is_active(int lane) const { return ((mask(exec) >> lane) & 1) != 0; }

  // Reads an operand of one or two registers, or a constant.
  uint64_t get(const Operand& operand, int lane = 0) const {
    if (operand.kind == Operand::constant || operand.kind == Operand::off) return operand.value;
    const uint64_t low = word(operand, 0, lane);
    return operand.registers == 1 ? low : low | uint64_t{word(operand, 1, lane)} << 32;
  }
  void set(const Operand& operand, uint64_t value, int lane = 0) {
    word(operand, 0, lane) = static_cast<uint32_t>(value);
    if (operand.registers > 1) word(operand, 1, lane) = static_cast<uint32_t>(value >> 32);
  }
  uint32_t word(const Operand& operand, int index, int lane) const {
    const uint64_t number = operand.value + index;
    return operand.kind == Operand::vector ? vectors[number][lane] : scalars[number];
  }
  uint32_t& word(const Operand& operand, int index, int lane) {
    const uint64_t number = operand.value + index;
    return operand.kind == Operand::vector ? vectors[number][lane] : scalars[number];
  }

  template <class Visit>
  void for_active_lanes(const Visit& visit) const {
    for (uint64_t left = mask(exec); left != 0; left &= left - 1) visit(__builtin_ctzll(left));
  }
};

// Each is empty for an instruction that has no model.
using Action = std::function<void(Wave&)>;
Action scalar_action(const Instruction& instruction);
Action vector_action(const Instruction& instruction);
Action memory_action(const Instruction& instruction);

}  // namespace rowgrad::cdna
