// Sums each distinct row's gradient and hands the rows to a sink, in groups.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/threads.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// Each worker has its own.
class Sink {
 public:
  // The rows of later calls belong to this table. Returns whether it can use SummedRows::squares.
  virtual bool open(int32_t table) = 0;
  // After Reducer::rank_rows, `rank` counts the distinct rows before these, over all tables.
  virtual void take(const SummedRows& rows, int64_t rank) = 0;
  // Returns whether it has summed and taken the rows itself.
  virtual bool take_sorted(const SortedRows&) { return false; }

 protected:
  ~Sink() = default;
};

class Reducer {
 public:
  // Throws if the workspace no longer holds the plan.
  Reducer(const VectorKernels& kernels, const Call& call, const Reduction& reduction);

  // Numbers the distinct rows, and returns how many there are.
  int64_t rank_rows();
  int64_t first_rank(int32_t table) const;

  // make_sink() gives a worker its sink.
  template <class MakeSink>
  void run(const MakeSink& make_sink) {
    ChunkQueue queue(chunks_, workers_);
    run_workers(call_.context, workers_, [&](int worker) {
      auto sink = make_sink();
      drain(queue, worker, sink);
    });
  }

  // Whether any worker has started. One that has, finishes all the work.
  bool has_run() const { return started_.load(); }
  const Workspace& workspace() const { return workspace_; }

 private:
  void drain(ChunkQueue& queue, int worker, Sink& sink);
  int32_t table_of(int64_t chunk) const;

  friend class ChunkReducer;

  const VectorKernels& kernels_;
  const Call& call_;
  const Reduction& reduction_;
  const Workspace workspace_;
  int64_t chunks_;
  int64_t worker_bytes_;
  int workers_;
  bool ranked_ = false;
  std::atomic<bool> started_{false};
};

}  // namespace rowgrad::detail::cpu
