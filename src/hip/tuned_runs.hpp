// The first launch of a tuned update, in place of SumRuns. Nothing is added across a row here, so
// there is no need for groups. The runs' quads are laid end to end over the lanes, and no lane is
// idle if the width is a multiple of 16. For rows of 160 elements:
//
//   turn 0    lanes 0-39: run 0                         lanes 40-63: run 1
//   turn 1    lanes 0-15: run 1    lanes 16-55: run 2   lanes 56-63: run 3
//
// Every lane also has a second job, as a leader. For that the lanes are split evenly among the
// turn's runs, and each prepares two of its run's lookups at a time.
#pragma once

#include "hip/dies.hpp"
#include "hip/lookup_reader.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The runs of one table, in one tile of columns.
class RunTile {
 public:
  ROWGRAD_DEVICE RunTile(const Workspace& workspace, const LookupReader& reader, Range runs,
                         int first_column, int columns)
      : workspace_(workspace),
        reader_(reader),
        runs_(runs),
        first_quad_(first_column / 4),
        quads_(columns / 4),
        lanes_(greater(quads_, least_leaders)),
        reciprocal_((1 << 16) / lanes_ + 1) {
    const bool straddles = (lanes_ & (lanes_ - 1)) != 0;
    const uint32_t most_runs = straddles ? runs_in(lanes_ + 62) + 1 : runs_in(64);
    leader_shift_ = 5 - highest_bit(greater(most_runs, 2u) - 1);
  }

  // Takes the turns that start in these of the table's runs.
  ROWGRAD_DEVICE void sum(Range numbers) const {
    for (uint32_t first = round_up(numbers.begin * lanes_, 64u); first < numbers.end * lanes_;
         first += 64) {
      take_turn(runs_.begin + first / lanes_, first % lanes_);
    }
  }

 private:
  static constexpr uint32_t least_leaders = 4;
  static constexpr int depth = 2 * least_leaders;  // a lane loads this many lookups at once

  struct AllQuads {
    template <class Visit>
    ROWGRAD_DEVICE void for_each(const Visit& visit) const {
      unrolled<depth>(visit);
    }
    ROWGRAD_DEVICE int skip(int, int) const { return 0; }
  };

  // Divides by lanes_ without a division. It is exact below 128.
  ROWGRAD_DEVICE uint32_t runs_in(uint32_t lanes) const { return lanes * reciprocal_ >> 16; }

  // `done` counts the first run's lanes that were in the turn before.
  ROWGRAD_DEVICE void take_turn(uint32_t first_run, uint32_t done) const {
    // As a leader, the lane finds a run's lookups and the place for its sum.
    const uint32_t led = first_run + (lane() >> leader_shift_);
    Range lookups{0, 0};
    uint32_t run_sum = BufferView::nowhere;
    if (led < runs_.end) {
      const Run run = workspace_.runs.get(led);
      const Range row = workspace_.lookups_of(run.row);
      lookups.begin = row.begin + run.number * run_length;
      lookups.end = lesser(lookups.begin + run_length, row.end);
      run_sum = 16 * static_cast<uint32_t>(workspace_.run_sum_index(row.begin, run.number, 0));
    }
    lookups.begin += 2 * (lane() & ((1 << leader_shift_) - 1));

    // As the holder of a quad, it sums that quad of what may be another run.
    const uint32_t own_run = runs_in(done + lane());
    const uint32_t quad = done + lane() - own_run * lanes_;
    const auto column = [&](int shift) {
      return quad < quads_ ? (first_quad_ + quad) << shift : BufferView::nowhere;
    };
    const auto leader = static_cast<int>(own_run << leader_shift_);
    const Packed sum = sum_run(lookups, leader, column(reader_.gradient.shift()));
    BufferView{reinterpret_cast<uintptr_t>(workspace_.run_sums.data)}.store<16>(
        bit_cast<Bits>(sum), from_lane(run_sum, leader) + column(4));
  }

  ROWGRAD_DEVICE Packed sum_run(Range lookups, int first_leader, uint32_t column) const {
    const auto request_pair = [&](SortedLookup(&pair)[2]) {
      unrolled<2>([&](int k) {
        pair[k] = reader_.request(lookups.begin + k, lookups.begin + k < lookups.end);
      });
    };
    Packed sum(identity());
    SortedLookup next[2];
    request_pair(next);
    LaneMask have_lookups = ballot(lookups.begin < lookups.end);
    do {
      const float scales[2] = {next[0].scale, next[1].scale};
      uint32_t own[2];
      unrolled<2>(
          [&](int k) { own[k] = reader_.offset_of(next[k], lookups.begin + k < lookups.end); });
      lookups.begin += 2 << leader_shift_;
      const LaneMask have_more = ballot(lookups.begin < lookups.end);
      if (have_more != 0) request_pair(next);
      // Fold the ballot, so that bit k says whether the k-th leader of any run has a lookup.
      for (int shift = 5; shift >= leader_shift_; --shift)
        have_lookups |= have_lookups >> (1 << shift);
      have_lookups &= (LaneMask{1} << (1 << leader_shift_)) - 1;
      int leader = first_leader;
      do {
        uint32_t offsets[depth];
        unrolled<depth>(
            [&](int k) { offsets[k] = from_lane(own[k % 2], leader + k / 2) + column; });
        Packed values[depth];
        request<Reuse::likely>(AllQuads{}, reader_.gradient, offsets, values);
        reader_.finish(AllQuads{}, values,
                       [&](int k) { return from_lane(scales[k % 2], leader + k / 2); });
        const bool is_ragged = any(offsets[depth - 1] >= BufferView::nowhere);
        if (holds(is_ragged, false)) unrolled<depth>([&](int k) { sum = sum + values[k]; });
        if (holds(is_ragged, true)) {
          unrolled<depth>([&](int k) {
            branch(offsets[k] < BufferView::nowhere, [&] { sum = sum + values[k]; });
          });
        }
        leader += least_leaders;
        have_lookups >>= least_leaders;
      } while (have_lookups != 0);
      have_lookups = have_more;
    } while (have_lookups != 0);
    return sum;
  }

  const Workspace& workspace_;
  const LookupReader& reader_;
  Range runs_;
  uint32_t first_quad_;
  uint32_t quads_;
  uint32_t lanes_;  // that a run takes
  uint32_t reciprocal_;
  int leader_shift_;  // the logarithm of a run's leaders, which are from 4 to 32
};

// It follows the schedule that the plan made for SumRuns, so a wave takes the same chunk of runs.
struct TunedRuns {
  static constexpr const char* name = "tuned_runs";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  Reducer reducer;
  RunTurns run_turns;
  DieOrder order;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = reducer.workspace;
    if (!is_cdna() || !reducer.is_current()) return;
    order.take(workspace.run_schedule, [&](uint32_t index, Range chunk) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      const LookupReader reader(reducer, table);
      const Groups groups = run_turns.groups(table.width);
      const Range runs = workspace.runs_of_table(index);
      const uint32_t turns = groups.turns(runs.size());
      for (uint32_t tile = chunk.begin / turns; tile * turns < chunk.end; ++tile) {
        const auto runs_before = [&](uint32_t turn) {
          return lesser((greater(turn, tile * turns) - tile * turns) * groups.count(), runs.size());
        };
        const auto column = static_cast<int>(tile * groups.columns());
        RunTile(workspace, reader, runs, column, lesser(table.width - column, groups.columns()))
            .sum({runs_before(chunk.begin), runs_before(chunk.end)});
      }
    });
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
