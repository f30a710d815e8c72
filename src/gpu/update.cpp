// The sinks that change rows in place: the optimizers, and the dense gradient.
#include "gpu/backend.hpp"
#include "gpu/rows.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

struct Buffers {
  void* weights;
  float* state[2];
};

// Takes a task's rows through an optimizer. Rows that fit one tile are read once and stay in
// registers. Wider ones take a pass over their tiles for each phase, and sum the gradient again.
template <class Method, class T>
class TaskUpdate {
 public:
  static constexpr int pack = pack_size<T>;
  using Task = RowTask<pack>;

  ROWGRAD_DEVICE TaskUpdate(const Buffers& buffers, const TableLayout& table, const Rule& rule,
                            const Task& task)
      : buffers_(buffers), table_(table), rule_(rule), task_(task) {}

  ROWGRAD_DEVICE void run() {
    if constexpr (row_slot<Method> >= 0) {
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) {
        methods_[s].row_state = as_float(load_if<4>(task_.is_active(s), row_state(s)).words[0]);
      }
    }
    const bool wide = task_.tiles() > 1;
    for (int pass = wide ? 0 : 2; pass <= 2; ++pass) {
      if ((pass == 0 && !runs<0>()) || (pass == 1 && !runs<1>())) continue;
      TileSum earlier[2];
      for (int tile = 0; tile < task_.tiles(); ++tile) {
        // Asked for first, so that they arrive while the gradient is summed.
        request(tile, pass > 0 || !Method::opens_with_gradient_alone(rule_));
        task_.gradient(tile, gradient_);
        if (pass == 0 || !wide) measure<0>(tile, earlier);
        if (pass == 1 || !wide) measure<1>(tile, earlier);
        if (pass == 2) apply(tile);
      }
    }
    if constexpr (row_slot<Method> >= 0) {
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) {
        store_if(task_.leads(s), row_state(s), gpu::Chunk<4>{{as_bits(methods_[s].row_state)}});
      }
    }
  }

 private:
  static constexpr int slots = Task::slots;
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;

  struct Places {
    Place of[slots];
  };

  template <int Index>
  ROWGRAD_DEVICE bool runs() const {
    return sums_in<Method, Index> != 0 && Method::runs(Phase<Index>{}, rule_);
  }

  ROWGRAD_DEVICE float* row_state(int s) const {
    constexpr int slot = row_slot<Method>;
    return buffers_.state[slot] + start_of(table_.state[slot], task_.id(s));
  }

  ROWGRAD_DEVICE Places places(const void* base, const RowLayout& rows, int tile,
                               bool needed = true) const {
    Places result;
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      result.of[s] = {base, start_of(rows, task_.id(s)) + task_.column(s, tile),
                      needed ? task_.count(s, tile) : 0};
    }
    return result;
  }

  ROWGRAD_DEVICE void request(int tile, bool needed) {
    load(places(buffers_.weights, table_.weights, tile, needed).of, weights_);
    if constexpr (has_state1) {
      load_floats<float>(places(buffers_.state[0], table_.state[0], tile, needed).of, state1_);
    }
    if constexpr (has_state2) {
      load_floats<float>(places(buffers_.state[1], table_.state[1], tile, needed).of, state2_);
    }
  }

  ROWGRAD_DEVICE Element<float> element(int s, int e) const {
    return {from_bits<T>(weights_[s].bits(e)), gradient_[s][e], has_state1 ? state1_[s][e] : 0,
            has_state2 ? state2_[s][e] : 0};
  }

  template <int Index>
  ROWGRAD_DEVICE void measure(int tile, TileSum (&earlier)[2]) {
    if constexpr (sums_in<Method, Index> != 0) {
      if (!runs<Index>()) return;
      typename Task::Tile terms[2];
      for_each_element<slots, pack>([&](int s, int e) {
        const Terms<float> own = methods_[s].measure(Phase<Index>{}, rule_, element(s, e));
        terms[0][s][e] = own.first;
        terms[1][s][e] = own.second;
      });
      constexpr int last = sums_in<Method, Index> - 1;
      float sums[2][slots];
      task_.add_across(terms[0], tile, earlier[0], sums[0]);
      if constexpr (last == 1) task_.add_across(terms[1], tile, earlier[1], sums[1]);
      if (tile + 1 < task_.tiles()) return;
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) {
        methods_[s].settle(Phase<Index>{}, rule_, {sums[0][s], sums[last][s]});
      }
    }
  }

  ROWGRAD_DEVICE void apply(int tile) {
    typename Task::Tile moved;
    for_each_element<slots, pack>([&](int s, int e) {
      Element<float> own = element(s, e);
      methods_[s].apply(rule_, own);
      moved[s][e] = own.weight;
      state1_[s][e] = own.state1;
      state2_[s][e] = own.state2;
    });
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      weights_[s] = round_pack<T>(moved[s], rule_, table_, task_.id(s), task_.column(s, tile));
    }
    store(places(buffers_.weights, table_.weights, tile).of, weights_);
    if constexpr (has_state1) {
      store_floats<float>(places(buffers_.state[0], table_.state[0], tile).of, state1_);
    }
    if constexpr (has_state2) {
      store_floats<float>(places(buffers_.state[1], table_.state[1], tile).of, state2_);
    }
  }

  const Buffers& buffers_;
  const TableLayout& table_;
  const Rule& rule_;
  const Task& task_;
  Method methods_[slots];
  Pack<T, pack> weights_[slots];
  typename Task::Tile gradient_;
  typename Task::Tile state1_;
  typename Task::Tile state2_;
};

template <class Method, class T>
struct Update {
  static constexpr bool optimizes = !std::is_same_v<Method, Accumulate>;
  static constexpr const char* name = optimizes ? "update_rows" : "accumulate_rows";
  static constexpr int pack = pack_size<T>;

  Buffers buffers;

  static ROWGRAD_DEVICE bool serves(const TableLayout& table) {
    return table.dtype == dtype_for<T>;
  }

  ROWGRAD_DEVICE void take(const TableLayout& table, const Rule& rule,
                           const RowTask<pack>& task) const {
    TaskUpdate<Method, T>(buffers, table, rule, task).run();
  }
};

template <class Method>
void update_rows(Stream& stream, const Call& call, const Reduction& reduction,
                 const Preparation& preparation, const Buffers& buffers) {
  const Reducer reducer = prepare(stream, call, reduction, preparation);
  for_each_dtype(call.layout, [&](auto tag) {
    reduce_rows(stream, reduction.plan, reducer,
                Update<Method, typename decltype(tag)::Type>{buffers});
  });
}

}  // namespace

void GpuBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                        const Step& step) const {
  Stream stream = open(call);
  Optimizers::at(call.layout.optimizer, [&](auto tag) {
    update_rows<typename decltype(tag)::Type>(
        stream, call, reduction, {0, true, step},
        {storage.weights.data, {storage.state1.data, storage.state2.data}});
  });
}

void GpuBackend::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  Stream stream = open(call);
  update_rows<Accumulate>(stream, call, reduction, {}, {dense, {}});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
