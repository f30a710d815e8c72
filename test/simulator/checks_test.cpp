// The simulator itself: each fault that it promises to find, in a kernel broken on purpose, beside
// the same kernel mended.
#include <algorithm>
#include <set>

#include "gpu/platform.hpp"
#include "simulator/meter.hpp"
#include "support/support.hpp"

namespace rowgrad::detail::sim {
namespace {

using test::throws;

struct Words {
  uint32_t at[128];
};

template <class Body, int Threads = 128, class Memory = Words>
struct Probe {
  static constexpr const char* name = "probe";
  static constexpr int threads = Threads;
  using Shared = Memory;

  Body body;

  void operator()(Shared& shared) const { body(shared); }
};

int lane() { return thread_index() % wave_size(); }

class Simulator : public testing::TestWithParam<int> {
 protected:
  static constexpr int64_t size = 1024;

  template <int Threads = 128, class Shared = Words, class Body>
  void run(const Body& body, int64_t blocks = 1) {
    stream.launch(blocks, Probe<Body, Threads, Shared>{body});
  }

  template <int Threads = 128, class Shared = Words, class Body>
  testing::AssertionResult fails(std::vector<std::string> parts, const Body& body,
                                 int64_t blocks = 1) {
    parts.emplace_back("kernel 'probe'");
    return throws(ErrorKind::device, parts, [&] { run<Threads, Shared>(body, blocks); });
  }

  Span<std::byte> bytes(int64_t first, int64_t count) const {
    return {reinterpret_cast<std::byte*>(words + first), 4 * count};
  }

  Runtime runtime{{"sim", GetParam(), 1, simulator::small_tuning}};
  Stream stream{runtime, {}};
  Allocation memory{runtime, Context{}, 4 * size};
  uint32_t* words = static_cast<uint32_t*>(memory.data());
};

INSTANTIATE_TEST_SUITE_P(, Simulator, testing::Values(32, 64), testing::PrintToStringParamName());

TEST_P(Simulator, CollectivesSeeExactlyTheirOwnWave) {
  run(
      [](Words&) {
        const int first = thread_index() - lane();
        const auto value = static_cast<float>(thread_index());
        expect(shuffle(thread_index(), lane() ^ 5) == static_cast<uint32_t>(thread_index() ^ 5),
               "shuffle");
        expect(shuffle_xor(value, 17) == static_cast<float>(thread_index() ^ 17), "shuffle_xor");
        expect(uniform(first) == first, "uniform");
        // Waves may part ways.
        if (first != 0) return;
        expect(ballot(lane() % 2 == 1) == 0xaaaaaaaaaaaaaaaa >> (64 - wave_size()), "ballot");
      },
      3);
}

TEST_P(Simulator, EveryThreadRunsOnceInAnOrderThatOnlyTheSeedDecides) {
  const auto order = [&](uint64_t seed) {
    const Runtime seeded(stream.device(), seed);
    auto body = [out = words](Words&) {
      out[1 + atomic_add(out, 1u)] = block_index() * 128 + thread_index();
    };
    words[0] = 0;
    Stream(seeded, {}).launch(4, Probe<decltype(body)>{body});
    return std::vector<uint32_t>(words + 1, words + 1 + words[0]);
  };
  EXPECT_EQ(order(1), order(1));
  std::set<uint32_t> blocks;
  std::set<uint32_t> waves;
  std::set<uint32_t> lanes;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const std::vector<uint32_t> threads = order(seed);
    ASSERT_EQ(threads.size(), 512);
    ASSERT_EQ(std::set<uint32_t>(threads.begin(), threads.end()).size(), 512);
    blocks.insert(threads[0] / 128);
    waves.insert(threads[0] % 128 / GetParam());
    lanes.insert(threads[0] % GetParam());
  }
  EXPECT_EQ(blocks.size(), 4);
  EXPECT_EQ(waves.size(), 128 / GetParam());
  EXPECT_GT(lanes.size(), 12);
}

TEST_P(Simulator, RefusesACollectiveThatALaneMisses) {
  EXPECT_TRUE(fails({"shuffle at checks_test.cpp:", "the end of the kernel"}, [](Words&) {
    if (lane() != 7) shuffle(1, 0);
  }));
  EXPECT_TRUE(fails({"sync_block", "another lane"}, [](Words&) {
    if (thread_index() != 100) sync_block();
  }));
  EXPECT_TRUE(fails({"sync_block", "another wave"}, [](Words&) {
    if (thread_index() < 64) sync_block();
  }));
  // A failure leaves nothing behind.
  run([](Words&) { sync_block(); });
}

TEST_P(Simulator, RefusesACollectiveReachedFromTwoPlaces) {
  // Outside the macros, within which all lines have one number.
  const auto lanes_part = [](Words&) {
    if (lane() < 9) ballot(true);
    if (lane() >= 9) ballot(true);
  };
  const auto waves_part = [](Words&) {
    if (thread_index() < 64) sync_block();
    if (thread_index() >= 64) sync_block();
  };
  EXPECT_TRUE(fails({"another lane of its wave reached ballot"}, lanes_part));
  EXPECT_TRUE(fails({"another wave of its block reached sync_block"}, waves_part));
}

TEST_P(Simulator, RefusesLanesThatDisagree) {
  EXPECT_TRUE(fails({"disagree in uniform"}, [](Words&) { uniform(lane() / 31); }));
  EXPECT_TRUE(fails({"disagree in shuffle_xor"}, [](Words&) { shuffle_xor(1, lane()); }));
  EXPECT_TRUE(fails({"lane is in the wave"}, [](Words&) { shuffle_xor(1, wave_size()); }));
  EXPECT_TRUE(fails({"read_constant", "disagree"},
                    [at = words](Words&) { read_constant(at + lane() / 31); }));
  run([at = words](Words&) { read_constant(at + thread_index() / wave_size()); });
}

TEST_P(Simulator, RefusesAConstantThatTheLaunchWrites) {
  EXPECT_TRUE(fails({"this launch writes"}, [at = words](Words&) { *at = read_constant(at) + 1; }));
}

TEST_P(Simulator, RefusesALaunchPastTheLimits) {
  const auto idle = [](auto&) {};
  EXPECT_TRUE(fails({"0 blocks"}, idle, 0));
  EXPECT_TRUE(fails({"4194305 blocks"}, idle, gpu::max_blocks + 1));
  EXPECT_TRUE(fails<1088>({"1088 threads a block"}, idle));
  EXPECT_TRUE(fails<96>({"not a multiple of 64"}, idle));
  EXPECT_TRUE(fails<1024>({"4294967296 threads"}, idle, gpu::max_blocks));
  EXPECT_TRUE((fails<64, std::array<char, 49153>>({"49153 bytes of shared memory"}, idle)));
  const auto with_arguments = [](auto array) {
    return [array](auto&) { expect(array[0] == 0, "zero"); };
  };
  EXPECT_TRUE(fails({"4097 bytes of arguments"}, with_arguments(std::array<char, 4097>{})));
  run<1024, std::array<char, 49152>>(with_arguments(std::array<char, 4096>{}));
}

TEST_P(Simulator, RefusesAMisalignedAccessOfAnActiveLane) {
  EXPECT_TRUE(fails({"load_if of 16 bytes", "misaligned"},
                    [at = words](Words&) { load_if<16>(lane() == 3, at + 2); }));
  EXPECT_TRUE(fails({"store_if of 8 bytes", "misaligned"},
                    [at = words](Words&) { store_if(true, at + 1, gpu::Words<8>{}); }));
  words[2] = 9;
  run([at = words](Words&) { expect(load_if<16>(false, at + 2).words[0] == 0, "zeros"); });
}

TEST_P(Simulator, RefusesAFalseExpectation) {
  const auto body = [](Words&) { expect(block_index() != 2 || thread_index() != 70, "luck"); };
  EXPECT_TRUE(fails({"block 2, thread 70", "luck"}, body, 3));
}

TEST_P(Simulator, RefusesAReadOfUnwrittenSharedMemory) {
  const auto written_below = [](int blocks) {
    return [blocks](Words& shared) {
      if (block_index() < blocks) write(&shared.at[thread_index()], 1u);
      sync_block();
      read(&shared.at[127 - thread_index()]);
    };
  };
  run(written_below(8), 8);
  // What an earlier block wrote does not count.
  EXPECT_TRUE(fails({"block 7", "unwritten shared memory"}, written_below(7), 8));
  EXPECT_TRUE(fails({"unwritten shared memory"}, [](Words& shared) { atomic_add(shared.at, 1u); }));
}

TEST_P(Simulator, RefusesARaceInSharedMemory) {
  const auto exchange = [](int distance, bool sync_before, bool sync_after) {
    return [=](Words& shared) {
      write(&shared.at[thread_index()], 0u);
      sync_block();
      write(&shared.at[thread_index()], 1u);
      sync_before ? sync_block() : void(ballot(true));
      read(&shared.at[thread_index() ^ distance]);
      sync_after ? sync_block() : void(ballot(true));
      write(&shared.at[thread_index()], 2u);
    };
  };
  run(exchange(1, true, true));
  run(exchange(64, true, true));
  EXPECT_TRUE(fails({"races with a write", "no sync_block"}, exchange(1, false, true)));
  EXPECT_TRUE(fails({"races with a read", "no sync_block"}, exchange(1, true, false)));
  EXPECT_TRUE(fails({"races", "no sync_block"}, exchange(64, false, false)));
}

// The ballots put three accesses to one word in order, but only a sync_block would part them.
TEST_P(Simulator, RefusesARaceThatAnotherAccessHides) {
  using simulator::Access;
  struct Use {
    int thread;
    Access access;
  };
  const auto in_order = [](std::array<Use, 3> uses) {
    return [uses](Words& shared) {
      write(&shared.at[thread_index()], 0u);
      sync_block();
      for (const Use& use : uses) {
        if (thread_index() == use.thread) watched(use.access, shared.at, CallSite::here());
        ballot(true);
      }
    };
  };
  run(in_order({{{0, Access::atomic}, {1, Access::atomic}, {0, Access::atomic}}}));
  run(in_order({{{1, Access::read}, {1, Access::atomic}, {1, Access::write}}}));
  EXPECT_TRUE(fails({"races with a read", "by thread 0"},
                    in_order({{{0, Access::read}, {1, Access::read}, {1, Access::write}}})));
  EXPECT_TRUE(fails({"races with an atomic", "by thread 0"},
                    in_order({{{0, Access::atomic}, {1, Access::atomic}, {1, Access::read}}})));
  EXPECT_TRUE(fails({"races with a write", "by thread 0"},
                    in_order({{{0, Access::write}, {0, Access::atomic}, {1, Access::atomic}}})));
}

TEST_P(Simulator, RefusesEachKindOfReadOfUnwrittenScratch) {
  stream.mark_unwritten(bytes(0, 8));
  const std::vector<std::string> unwritten = {"unwritten scratch"};
  uint32_t* const at = words;
  EXPECT_TRUE(fails(unwritten, [=](Words&) { read(at + 7); }));
  EXPECT_TRUE(fails(unwritten, [=](Words&) { read_constant(at); }));
  EXPECT_TRUE(fails(unwritten, [=](Words&) { atomic_add(at, 1u); }));
  EXPECT_TRUE(fails(unwritten, [=](Words&) { atomic_exchange(at, 1u); }));
  const auto load = [=](Words&) { load_if<16>(true, at); };
  stream.zero(at, 4);
  run([=](Words&) { write(at + 1, 1u); });
  run([=](Words&) { store_if(true, at + 2, gpu::Words<4>{}); });
  EXPECT_TRUE(fails(unwritten, load));
  memory.write(12, words + 100, 4);
  run(load);
  stream.mark_unwritten(bytes(3, 1));
  EXPECT_TRUE(fails(unwritten, load));
}

TEST_P(Simulator, FreedScratchIsOutOfBoundsAndItsSuccessorIsWritten) {
  stream.mark_unwritten(bytes(0, size));
  memory = {};
  EXPECT_TRUE(fails({"out of bounds"}, [at = words](Words&) { read(at); }));
  memory = {runtime, Context{}, 4 * size};
  run([at = static_cast<uint32_t*>(memory.data())](Words&) { expect(read(at) == 0, "zero"); });
}

TEST_P(Simulator, RefusesAPrimitiveOutOfBounds) {
  const uint32_t on_host = 0;
  run([at = words](Words&) { load_if<8>(true, at + size - 2); });
  EXPECT_TRUE(fails({"out of bounds"}, [at = words](Words&) { load_if<8>(true, at + size); }));
  EXPECT_TRUE(fails({"out of bounds"}, [at = words](Words&) { write(at - 1, 0u); }));
  EXPECT_TRUE(fails({"out of bounds"}, [&](Words&) { read(&on_host); }));
  EXPECT_TRUE(
      fails({"out of bounds"}, [](Words& shared) { write(shared.at + thread_index() + 1, 0u); }));
}

TEST_P(Simulator, TheSanitizerStopsAnyOtherAccessOutOfBounds) {
#ifndef ROWGRAD_ASAN
  GTEST_SKIP() << "needs a build with -fsanitize=address";
#endif
  const auto overrun = [](uint32_t* last) {
    return [last](Words&) {
      sync_block();
      last[thread_index() / 127] = 1;
    };
  };
  constexpr int64_t large = int64_t{1} << 22;
  const Allocation mapped(runtime, Context{}, 4 * large);
  run(overrun(words + size - 2));
  EXPECT_DEATH(run(overrun(words + size - 1)), "AddressSanitizer");
  EXPECT_DEATH(run(overrun(static_cast<uint32_t*>(mapped.data()) + large - 1)), "AddressSanitizer");
  EXPECT_DEATH(run([&](Words& shared) { overrun (&shared.at[127])(shared); }),
               "heap-buffer-overflow");
  EXPECT_DEATH(run([&](Words& shared) {
                 uint32_t registers[4] = {};
                 overrun (&registers[3])(shared);
                 write(&shared.at[thread_index()], registers[3]);
               }),
               "stack-buffer-overflow");
}

TEST_P(Simulator, TheSortIsStableOnTheLowBitsAndChecksItsArrays) {
  const uint32_t input[] = {0x13, 0x21, 0x03, 0x02, 0, 1, 2, 3};
  stream.mark_unwritten(bytes(0, 32));
  memory.write(0, input, 28);
  gpu::SortJob<uint32_t> job{{words, words + 8}, {words + 4, words + 12}, 4, 3};
  const auto sort = [&] { stream.sort(job, bytes(16, 4)); };
  EXPECT_TRUE(throws(ErrorKind::device, {"payload", "unwritten"}, sort));
  memory.write(0, input, sizeof input);
  stream.zero(words + 16, 16);
  sort();
  ASSERT_EQ(job.result, 1);
  EXPECT_EQ(std::vector(words + 8, words + 16),
            (std::vector<uint32_t>{0x21, 0x02, 0x13, 0x03, 1, 3, 0, 2}));
  run([at = words](Words&) { read(at + 8 + lane() % 8); });
  EXPECT_TRUE(fails({"unwritten scratch"}, [at = words](Words&) { read(at + 16); }));
  EXPECT_TRUE(fails({"unwritten scratch"}, [at = words](Words&) { read(at); }));
  job.sort_keys[1] = words + 7;
  EXPECT_TRUE(throws(ErrorKind::device, {"overlap"}, sort));
  job.bits = 33;
  EXPECT_TRUE(throws(ErrorKind::device, {"33 of 32 bits"}, sort));
}

TEST_P(Simulator, ACapturingStreamRunsNothingAndRefusesToWait) {
  simulator::Graph graph;
  auto body = [at = words](Words&) { atomic_add(at, 1u); };
  Stream(runtime, {0, &graph}).launch(2, Probe<decltype(body)>{body});
  EXPECT_EQ(words[0], 0);
  graph.replay();
  graph.replay();
  EXPECT_EQ(words[0], 512);
  uint32_t copy = 0;
  EXPECT_TRUE(throws(ErrorKind::device, {"capturing"}, [&] {
    runtime.read({0, &graph}, words, &copy, 4);
  }));
}

TEST_P(Simulator, TheMeterCountsRequests) {
  using simulator::Role;
  simulator::Meter meter;
  meter.name(Role::table, words, 2048);
  meter.name(Role::gradient, words + 512, 2048);
  run<64>([at = words](Words&) {
    const bool first_wave = thread_index() < wave_size();
    const int64_t place = lane();
    load_if<16>(first_wave && place < 8, at + 4 + 4 * place);  // 128 bytes astride 5 sectors
    load_if<16>(false, at);
    load_if<16>(first_wave, at + 512);
    store_if(first_wave && place < 3, at + 8 * place, gpu::Words<4>{});
    ballot(true);
    load_if<16>(first_wave, at + 512);
  });
  const simulator::LaunchCounts counts = meter.take().at(0);
  const auto moved = [&](Role role) {
    const simulator::Traffic& traffic = counts.moved[static_cast<size_t>(role)];
    return test::Integers{traffic.bytes, traffic.sectors};
  };
  EXPECT_EQ(moved(Role::table), (test::Integers{128 + 12, 5 + 3}));
  EXPECT_EQ(moved(Role::gradient), (test::Integers{32, 2}));
  EXPECT_EQ(counts.row_load_lanes, 3 * GetParam());
  EXPECT_EQ(counts.busy_row_load_lanes, 8 + 2 * GetParam());
  EXPECT_EQ(counts.blocks.at(0).gradient_bytes, 32 * GetParam());
}

}  // namespace
}  // namespace rowgrad::detail::sim
