// Sums each distinct row's gradient, and hands the rows to a sink. reduce.cpp has the picture.
#pragma once

#include <cstdint>

#include "cpu/threads.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// Each worker has its own copy of a sink.
class Sink {
 public:
  // The rows of later calls belong to this table. Returns whether SummedRows::squares is of use.
  virtual bool open(const TableLayout& table) = 0;
  // After Reducer::rank_rows, `rank` counts the distinct rows before these, over all tables.
  virtual void take(const TableLayout& table, const SummedRows& rows, int64_t rank) = 0;
  // A sink may sum the rows itself. Returns whether it has.
  virtual bool take_sorted(const TableLayout&, const SortedRows&) { return false; }

 protected:
  ~Sink() = default;
};

class Reducer {
 public:
  // Throws if the workspace no longer holds the plan.
  Reducer(const VectorKernels& kernels, const Call& call, const Reduction& reduction);

  const Workspace workspace;

  // Numbers the distinct rows, and returns how many there are.
  int64_t rank_rows();
  int64_t first_rank(int32_t table) const {
    return workspace.chunk_ranks[workspace.tables[table].first_chunk];
  }

  // Gives the sink every row, or if the parallel-for fails perhaps none. With every row,
  // `step_count` goes up by one.
  template <class AnySink>
  void reduce_into(const AnySink& sink, int64_t* step_count = nullptr) const {
    ChunkQueue queue(chunks_, workers_);
    const auto work = [&](int worker) {
      AnySink own = sink;
      drain(queue, worker, own);
    };
    run_all_or_nothing(call_.context, workers_, work, [&] {
      if (step_count != nullptr) ++*step_count;
    });
  }

 private:
  class Worker;

  void drain(ChunkQueue& queue, int worker, Sink& sink) const;
  int32_t table_of(int64_t chunk) const;

  const VectorKernels& kernels_;
  const Call& call_;
  const Reduction& reduction_;
  int64_t chunks_;
  int workers_;
  int64_t worker_bytes_;
  bool is_ranked_ = false;
};

}  // namespace rowgrad::detail::cpu
