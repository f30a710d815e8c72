// The vector unit. Reciprocals and roots are exact here, and a division takes its result from the
// last instruction of the compiler's sequence, so this does not test that sequence.
#include <algorithm>
#include <cmath>

#include "cdna/numbers.hpp"
#include "cdna/wave.hpp"
#include "core/scalar_lanes.hpp"

namespace rowgrad::cdna {
namespace {

namespace scalar = detail::scalar;

U u24(U value) { return value & 0xffffff; }
int64_t i24(U value) { return i32(value << 8) >> 8; }
U to_half(U value) { return scalar::round_nearest(detail::Tag<Half>{}, f32(value)); }
U fused(U a, U b, U c) { return bits(std::fma(f32(a), f32(b), f32(c))); }

U to_unsigned(U value, U, U) {
  const double real = f32(value);
  return real > 0 ? static_cast<U>(std::min(real, double{UINT32_MAX})) : 0;
}

U permute(U high, U low, U selectors) {
  U result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const U selector = selectors >> shift & 0xff;
    const U byte =
        selector < 8 ? (high << 32 | u32(low)) >> 8 * selector : (selector > 12 ? ~U{0} : 0);
    result |= (byte & 0xff) << shift;
  }
  return result;
}

U is_of_class(U value, U classes, U) {
  const std::map<int, int> from_zero{
      {FP_ZERO, 0}, {FP_SUBNORMAL, 1}, {FP_NORMAL, 2}, {FP_INFINITE, 3}};
  if (std::isnan(f32(value))) return classes >> (value >> 22 & 1) & 1;
  const int distance = from_zero.at(std::fpclassify(f32(value)));
  return classes >> (std::signbit(f32(value)) ? 5 - distance : 6 + distance) & 1;
}

// Those that also give a mask have its bit at place 32 of their result.
using Operation = std::function<U(U a, U b, U c)>;
const std::map<std::string, U (*)(U, U, U)> operations{
    {"mov_b32", [](U a, U, U) { return a; }},
    {"mov_b64", [](U a, U, U) { return a; }},
    {"cndmask_b32", [](U a, U b, U c) { return c != 0 ? b : a; }},
    {"not_b32", [](U a, U, U) { return ~a; }},
    {"and_b32", [](U a, U b, U) { return a & b; }},
    {"or_b32", [](U a, U b, U) { return a | b; }},
    {"xor_b32", [](U a, U b, U) { return a ^ b; }},
    {"or3_b32", [](U a, U b, U c) { return a | b | c; }},
    {"and_or_b32", [](U a, U b, U c) { return (a & b) | c; }},
    {"bfi_b32", [](U a, U b, U c) { return (a & b) | (~a & c); }},
    {"bfe_u32", [](U a, U b, U c) { return u32(a) >> (b & 31) & ((U{1} << (c & 31)) - 1); }},
    {"bfe_i32", [](U a, U b, U c) -> U { return i32(u32(a) >> b << (32 - c)) >> (32 - c); }},
    {"bfrev_b32", [](U a, U, U) -> U { return reversed(u32(a)); }},
    {"ffbh_u32", [](U a, U, U) -> U { return u32(a) == 0 ? -1 : __builtin_clz(u32(a)); }},
    {"ffbl_b32", [](U a, U, U) -> U { return u32(a) == 0 ? -1 : __builtin_ctz(u32(a)); }},
    {"bcnt_u32_b32", [](U a, U b, U) { return __builtin_popcount(u32(a)) + b; }},
    {"perm_b32", permute},
    {"pack_b32_f16", [](U a, U b, U) { return (a & 0xffff) | b << 16; }},
    {"alignbit_b32", [](U a, U b, U c) { return (a << 32 | u32(b)) >> (c & 31); }},
    {"add_u16", [](U a, U b, U) { return (a + b) & 0xffff; }},
    {"lshlrev_b16", [](U a, U b, U) { return b << (a & 15) & 0xffff; }},
    {"lshrrev_b16", [](U a, U b, U) { return (b & 0xffff) >> (a & 15); }},
    {"lshlrev_b32", [](U a, U b, U) { return b << (a & 31); }},
    {"lshlrev_b64", [](U a, U b, U) { return b << (a & 63); }},
    {"lshrrev_b32", [](U a, U b, U) -> U { return u32(b) >> (a & 31); }},
    {"lshrrev_b64", [](U a, U b, U) { return b >> (a & 63); }},
    {"ashrrev_i32", [](U a, U b, U) -> U { return i32(b) >> (a & 31); }},
    {"ashrrev_i64", [](U a, U b, U) -> U { return i64(b) >> (a & 63); }},
    {"lshl_or_b32", [](U a, U b, U c) { return a << (b & 31) | c; }},
    {"lshl_add_u32", [](U a, U b, U c) { return (a << (b & 31)) + c; }},
    {"lshl_add_u64", [](U a, U b, U c) { return (a << (b & 7)) + c; }},
    {"add_lshl_u32", [](U a, U b, U c) { return (a + b) << (c & 31); }},
    {"xad_u32", [](U a, U b, U c) { return (a ^ b) + c; }},
    {"add3_u32", [](U a, U b, U c) { return a + b + c; }},
    {"add_u32", [](U a, U b, U) { return U{u32(a)} + u32(b); }},
    {"sub_u32", [](U a, U b, U) { return U{u32(a)} - u32(b); }},
    {"subrev_u32", [](U a, U b, U) { return U{u32(b)} - u32(a); }},
    {"add_co_u32", [](U a, U b, U) { return U{u32(a)} + u32(b); }},
    {"sub_co_u32", [](U a, U b, U) { return U{u32(a)} - u32(b); }},
    {"subrev_co_u32", [](U a, U b, U) { return U{u32(b)} - u32(a); }},
    {"addc_co_u32", [](U a, U b, U c) { return U{u32(a)} + u32(b) + c; }},
    {"subb_co_u32", [](U a, U b, U c) { return U{u32(a)} - u32(b) - c; }},
    {"subbrev_co_u32", [](U a, U b, U c) { return U{u32(b)} - u32(a) - c; }},
    {"min_i32", [](U a, U b, U) -> U { return std::min(i32(a), i32(b)); }},
    {"max_i32", [](U a, U b, U) -> U { return std::max(i32(a), i32(b)); }},
    {"min_u32", [](U a, U b, U) -> U { return std::min(u32(a), u32(b)); }},
    {"max_u32", [](U a, U b, U) -> U { return std::max(u32(a), u32(b)); }},
    {"min3_i32",
     [](U a, U b, U c) -> U {
       return std::min({i32(a), i32(b), i32(c)});
     }},
    {"min3_u32",
     [](U a, U b, U c) -> U {
       return std::min({u32(a), u32(b), u32(c)});
     }},
    {"mul_lo_u32", [](U a, U b, U) { return a * b; }},
    {"mul_hi_u32", [](U a, U b, U) { return U{u32(a)} * u32(b) >> 32; }},
    {"mul_hi_i32", [](U a, U b, U) -> U { return i32(a) * i32(b) >> 32; }},
    {"mul_u32_u24", [](U a, U b, U) { return u24(a) * u24(b); }},
    {"mul_hi_u32_u24", [](U a, U b, U) { return u24(a) * u24(b) >> 32; }},
    {"mul_i32_i24", [](U a, U b, U) -> U { return i24(a) * i24(b); }},
    {"mad_u32_u24", [](U a, U b, U c) { return u24(a) * u24(b) + c; }},
    {"mad_i32_i24", [](U a, U b, U c) { return i24(a) * i24(b) + c; }},
    {"mad_u64_u32", [](U a, U b, U c) { return U{u32(a)} * u32(b) + c; }},
    {"mad_i64_i32", [](U a, U b, U c) { return i32(a) * i32(b) + c; }},
    {"add_f32", [](U a, U b, U) { return bits(f32(a) + f32(b)); }},
    {"sub_f32", [](U a, U b, U) { return bits(f32(a) - f32(b)); }},
    {"subrev_f32", [](U a, U b, U) { return bits(f32(b) - f32(a)); }},
    {"mul_f32", [](U a, U b, U) { return bits(f32(a) * f32(b)); }},
    {"ldexp_f32", [](U a, U b, U) { return bits(std::ldexp(f32(a), static_cast<int>(b))); }},
    {"trunc_f32", [](U a, U, U) { return bits(std::trunc(f32(a))); }},
    {"fma_f32", fused},
    {"fmac_f32", fused},
    {"fmamk_f32", fused},
    {"fmaak_f32", fused},
    {"rcp_f32", [](U a, U, U) { return bits(1 / f32(a)); }},
    {"rcp_iflag_f32", [](U a, U, U) { return bits(1 / f32(a)); }},
    {"sqrt_f32", [](U a, U, U) { return bits(std::sqrt(f32(a))); }},
    {"div_scale_f32", [](U a, U, U) -> U { return u32(a); }},
    {"div_fmas_f32", fused},
    {"div_fixup_f32", [](U, U b, U c) { return bits(f32(c) / f32(b)); }},
    {"cvt_f32_u32", [](U a, U, U) { return bits(static_cast<float>(u32(a))); }},
    {"cvt_f32_i32", [](U a, U, U) { return bits(static_cast<float>(i32(a))); }},
    {"cvt_u32_f32", to_unsigned},
    {"cvt_f16_f32", [](U a, U, U) { return to_half(a); }},
    {"cvt_pk_f16_f32", [](U a, U b, U) { return to_half(a) | to_half(b) << 16; }},
    {"cvt_f32_f16",
     [](U a, U, U) { return bits(scalar::widen(detail::Tag<Half>{}, u32(a) & 0xffff)); }},
    {"cmp_class_f32", is_of_class}};

Operation find_operation(const std::string& name, const Instruction& instruction) {
  if (operations.count(name) != 0) return operations.at(name);
  if (name == "bitop3_b32" || name == "bitop3_b16") {
    return [table = instruction.number("bitop3")](U a, U b, U c) {
      U result = 0;
      for (int row = 0; row < 8; ++row) {
        if ((table >> row & 1) == 0) continue;
        result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
      }
      return result;
    };
  }
  const Comparison holds = name.rfind("cmp_", 0) == 0 ? comparison(name.substr(4)) : nullptr;
  if (!holds) return {};
  return [holds](U a, U b, U) { return U{holds(a, b)}; };
}

// The part of a register that an SDWA instruction selects.
struct Field {
  int shift = 0;
  int size = 64;

  Field(const Instruction& instruction, const std::string& modifier) {
    if (!instruction.has(modifier) || instruction.modifiers.at(modifier) == "DWORD") return;
    size = instruction.modifiers.at(modifier)[0] == 'B' ? 8 : 16;
    shift = size * instruction.number(modifier);
  }

  U mask() const { return ~U{0} >> (64 - size); }
};

struct Source {
  Operand operand;
  Field field;
  bool is_mask = false;
  std::array<int, lanes> from{};  // the lane that each reads

  U read(const Wave& wave, int lane) const {
    if (is_mask) return wave.get(operand) >> lane & 1;
    // DPP gives 0 for a lane that is switched off.
    U value = wave.is_active(from[lane]) ? wave.get(operand, from[lane]) : 0;
    value = value >> field.shift & field.mask();
    if (operand.extends_sign) value = i64(value << (64 - field.size)) >> (64 - field.size);
    if (operand.takes_magnitude) value &= INT32_MAX;
    return operand.negates ? value ^ 1u << 31 : value;
  }
};

int dpp_source(const Instruction& instruction, int lane) {
  if (instruction.has("quad_perm")) return (lane & ~3) + instruction.numbers("quad_perm")[lane & 3];
  return (lane & ~15) + ((lane - instruction.number("row_ror")) & 15);
}

bool has_only_modelled_modifiers(const Instruction& instruction) {
  static const std::map<std::string, std::string> modelled{
      {"quad_perm", ""},    {"row_ror", ""},    {"row_mask", "0xf"},
      {"bank_mask", "0xf"}, {"bound_ctrl", ""}, {"src0_sel", ""},
      {"src1_sel", ""},     {"dst_sel", ""},    {"dst_unused", "UNUSED_PAD"},
      {"bitop3", ""},       {"clamp", ""}};
  return std::all_of(
      instruction.modifiers.begin(), instruction.modifiers.end(), [](const auto& own) {
        const auto found = modelled.find(own.first);
        return found != modelled.end() && (found->second.empty() || found->second == own.second);
      });
}

Action lanewise_action(const std::string& name, const Instruction& instruction) {
  const Operation operation = find_operation(name, instruction);
  const bool saturates = instruction.has("clamp");
  const bool subtracts = name == "sub_u32" || name == "subrev_u32";
  if (!operation || !has_only_modelled_modifiers(instruction) ||
      (saturates && !subtracts && name != "add_u32")) {
    return {};
  }
  const auto mentions = [&](const char* part) { return name.find(part) != std::string::npos; };
  const bool compares = mentions("cmp_");
  const bool carries = mentions("_co_") || mentions("64_") || mentions("div_scale");
  std::vector<Operand> inputs(instruction.operands.begin() + (carries ? 2 : 1),
                              instruction.operands.end());
  const Operand result = instruction.operands[0];
  const Operand mask = instruction.operands[carries ? 1 : 0];
  if (name == "fmac_f32") inputs.push_back(result);
  inputs.resize(3);
  std::vector<Source> sources;
  for (int index = 0; index < 3; ++index) {
    Source& source =
        sources.emplace_back(Source{inputs[index],
                                    {instruction, "src" + std::to_string(index) + "_sel"},
                                    index == 2 && (mentions("cndmask") || mentions("_co_"))});
    for (int lane = 0; lane < lanes; ++lane) {
      source.from[lane] = index == 0 ? dpp_source(instruction, lane) : lane;
    }
  }
  return [=, field = Field(instruction, "dst_sel")](Wave& wave) {
    std::array<U, lanes> values;
    U votes = 0;
    wave.for_active_lanes([&](int lane) {
      U value = operation(sources[0].read(wave, lane), sources[1].read(wave, lane),
                          sources[2].read(wave, lane));
      votes |= (value >> (compares ? 0 : 32) & 1) << lane;
      if (saturates && value >> 32 != 0) value = subtracts ? 0 : UINT32_MAX;
      values[lane] = (value & field.mask()) << field.shift;
    });
    if (!compares) wave.for_active_lanes([&](int lane) { wave.set(result, values[lane], lane); });
    if (compares || carries) wave.set(mask, votes);
  };
}

// Two operations on pairs of registers. Each source picks a register of its pair for each.
Action packed_action(const std::string& name, const Instruction& instruction) {
  if (name != "add_f32" && name != "mul_f32" && name != "mov_b32") return {};
  const auto of_sources = [&](const char* modifier, int absent) {
    return instruction.has(modifier) ? instruction.numbers(modifier) : std::vector{absent, absent};
  };
  const std::array picks{of_sources("op_sel", 0), of_sources("op_sel_hi", 1)};
  const std::array signs{of_sources("neg_lo", 0), of_sources("neg_hi", 0)};
  return [=, operation = operations.at(name), operands = instruction.operands](Wave& wave) {
    wave.for_active_lanes([&](int lane) {
      const auto read = [&](int source, int half) {
        const Operand& operand = operands[1 + source];
        const U pair =
            operand.kind == Operand::constant ? u32(operand.value) : wave.get(operand, lane);
        return u32(pair >> 32 * picks[half][source]) ^ u32(signs[half][source]) << 31;
      };
      const auto half = [&](int which) {
        return name == "mov_b32" ? read(which, 0) : operation(read(0, which), read(1, which), 0);
      };
      wave.set(operands[0], u32(half(0)) | half(1) << 32, lane);
    });
  };
}

}  // namespace

Action vector_action(const Instruction& instruction) {
  const std::string name = instruction.name.substr(2);
  const std::vector<Operand>& operands = instruction.operands;
  if (name == "readfirstlane_b32") {
    return [=](Wave& wave) {
      const U active = wave.mask(exec);
      wave.set(operands[0], wave.get(operands[1], active == 0 ? 0 : __builtin_ctzll(active)));
    };
  }
  if (name == "readlane_b32" || name == "writelane_b32") {
    return [=](Wave& wave) {
      const auto lane = static_cast<int>(wave.get(operands[2]) % lanes);
      wave.set(operands[0], wave.get(operands[1], lane), lane);
    };
  }
  if (name == "mbcnt_lo_u32_b32" || name == "mbcnt_hi_u32_b32") {
    return [=, shift = name[6] == 'h' ? 32 : 0](Wave& wave) {
      wave.for_active_lanes([&](int lane) {
        const U below = U{u32(wave.get(operands[1], lane))} << shift & ((U{1} << lane) - 1);
        wave.set(operands[0], __builtin_popcountll(below) + wave.get(operands[2], lane), lane);
      });
    };
  }
  if (name.rfind("pk_", 0) == 0) return packed_action(name.substr(3), instruction);
  return lanewise_action(name, instruction);
}

}  // namespace rowgrad::cdna
