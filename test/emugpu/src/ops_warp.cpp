// The instructions that pass values between a warp's lanes, and those that tell a lane where it is.
#include "decode.hpp"

namespace emu {
namespace {

Action shfl(Decoder& d) {
  enum { indexed, up, down, butterfly };
  const int mode = d.require({"IDX", "UP", "DOWN", "BFLY"});
  const PredicateTarget out = d.predicate_target();
  const Target to = d.target();
  const Source a = d.source(), b = d.source(), c = d.source();
  return [=](Warp& w, Mask on) {
    const Row x = a.get(w), step = b.get(w), limits = c.get(w);
    const auto segment = [&](int l) { return i32(limits[l] >> 8 & 31); };
    const auto edge =
        each([&](int l) { return (l & segment(l)) | i32(limits[l] & 31 & ~segment(l)); });
    const auto from =
        mode == indexed
            ? each([&](int l) { return (l & segment(l)) | i32(step[l] & 31 & ~segment(l)); })
        : mode == up   ? each([&](int l) { return l - i32(step[l] & 31); })
        : mode == down ? each([&](int l) { return l + i32(step[l] & 31); })
                       : each([&](int l) { return l ^ i32(step[l] & 31); });
    const Mask valid = mode == up ? where([&](int l) { return from[l] >= edge[l]; })
                                  : where([&](int l) { return from[l] <= edge[l]; });
    const auto lane = each([&](int l) { return valid >> l & 1 ? from[l] : l; });
    // A lane that is not taking part has nothing defined to give.
    to.set(w, on, on == all_lanes ? each([&](int l) { return x[lane[l]]; }) : each([&](int l) {
             return on >> lane[l] & 1 ? x[lane[l]] : 0xfbfbfbfb;
           }));
    out.set(w, on, valid);
  };
}

Action vote(Decoder& d) {
  const int mode = d.require({"ALL", "ANY", "EQ"});
  const Target to = d.at_predicate() ? Target{} : d.target();
  const PredicateTarget out = d.predicate_target();
  const Predicate choice = d.predicate();
  return [=](Warp& w, Mask on) {
    const Mask ayes = on & choice.get(w);
    to.set(w, on, broadcast(ayes));
    out.set(w, on, (mode == 1 ? ayes != 0 : ayes == on || (mode == 2 && !ayes)) ? all_lanes : 0);
  };
}

Action match(Decoder& d) {
  const bool any = d.require({"ALL", "ANY"}), wide = d.take("U64");
  const PredicateTarget out = d.optional_predicate_target();
  const Target to = d.target();
  const Source a = d.source();
  return [=](Warp& w, Mask on) {
    Row peers{};
    const auto note = [&](Mask same, u64) {
      for_lanes(same, [&](int l) { peers[l] = any || same == on ? same : 0; });
    };
    if (wide)
      by_value(on, a.wide(w), note);
    else
      by_value(on, a.get(w), note);
    to.set(w, on, peers);
    out.set(w, on, peers[first_lane(on)] == on ? all_lanes : 0);
  };
}

Action redux(Decoder& d) {
  const int operation = d.choose({"AND", "OR", "XOR", "SUM", "MIN", "MAX"}, 0);
  const u32 bias = d.take("S32") ? 0x80000000 : 0;
  const Target to = d.target();
  const Source a = d.source();
  return [=](Warp& w, Mask on) {
    const Row x = a.get(w);
    u32 r = x[first_lane(on)];
    for_lanes(on & (on - 1), [&](int l) {
      const bool lower = (x[l] ^ bias) < (r ^ bias);
      const u32 results[] = {r & x[l], r | x[l],         r ^ x[l],
                             r + x[l], lower ? x[l] : r, lower ? r : x[l]};
      r = results[operation];
    });
    to.set(w, on, broadcast(r));
  };
}

// The predicate says which lanes differ from the one that was taken.
Action r2ur(Decoder& d) {
  const PredicateTarget out = d.optional_predicate_target();
  const Target to = d.target();
  return [=, a = d.source()](Warp& w, Mask on) {
    const Row x = a.get(w);
    const u32 value = x[first_lane(on)];
    to.set(w, on, broadcast(value));
    if (out.wanted()) out.set(w, on, where([&](int l) { return x[l] != value; }));
  };
}

std::function<Row(const Warp&)> special_register(const std::string& name) {
  const auto fixed = [](auto function) {
    return [row = each([&](int l) { return u32(function(l)); })](const Warp&) { return row; };
  };
  const int axis = name.back() - 'X';
  if (starts_with(name, "SR_CTAID."))
    return [=](const Warp& w) { return broadcast(w.block->index[axis]); };
  if (starts_with(name, "SR_TID.")) {
    return [=](const Warp& w) {
      const auto size = w.launch->block;
      const u32 first = 32 * w.index, stride = axis == 0   ? 1
                                               : axis == 1 ? size[0]
                                                           : size[0] * size[1];
      if (size[0] % 32) return each([&](int l) { return (first + l) / stride % size[axis]; });
      return each([start = first / stride % size[axis], step = axis == 0](int l) {
        return start + l * step;
      });
    };
  }
  if (name == "SRZ" || name == "SR_CgaCtaId") return fixed([](int) { return 0; });
  if (name == "SR_SWINHI") return fixed([](int) { return shared_window; });
  if (name == "SR_LANEID") return fixed([](int l) { return l; });
  if (name == "SR_EQMASK") return fixed([](int l) { return 1u << l; });
  if (name == "SR_LTMASK") return fixed([](int l) { return (1u << l) - 1; });
  if (name == "SR_LEMASK") return fixed([](int l) { return (2u << l) - 1; });
  if (name == "SR_GTMASK") return fixed([](int l) { return -(2u << l); });
  if (name == "SR_GEMASK") return fixed([](int l) { return -(1u << l); });
  if (name == "SR_VIRTUALSMID")
    return [](const Warp& w) { return broadcast(w.block->place % chip::sm_count()); };
  if (name == "SR_CLOCKLO" || name == "SR_GLOBALTIMERLO")
    return [](const Warp& w) { return broadcast(w.launch->instructions); };
  throw Unknown{"special register " + name};
}

Action read_special(Decoder& d) {
  const bool wide = d.opcode == "CS2R" && !d.take("32");
  const Target to = d.target();
  return [=, value = special_register(d.word())](Warp& w, Mask on) {
    to.set(w, on, value(w));
    if (wide) to.set(w, on, broadcast(0), 1);
  };
}

}  // namespace

Opcodes warp_opcodes() {
  constexpr Pipe none = Pipe::none, alu = Pipe::alu;
  return {{"SHFL", {Pipe::memory, shfl}}, {"VOTE", {alu, vote}},
          {"VOTEU", {alu, vote}},         {"MATCH", {Pipe::special, match}},
          {"REDUX", {alu, redux}},        {"R2UR", {none, r2ur}},
          {"S2R", {none, read_special}},  {"S2UR", {none, read_special}},
          {"CS2R", {alu, read_special}}};
}

}  // namespace emu
