// The calls on the maps of keyed and cached tables. `places` is a _kernels.Places.
#pragma once

#include <tuple>

#include "kernels.hpp"

namespace rowgrad::python {

class Maps {
 public:
  // The kernels must be for the kind of optimizer whose state the places hold.
  explicit Maps(Kernels kernels) : kernels_(std::move(kernels)) {}

  // Returns a tensor with the slot of each of the batch's keys.
  nb::object map_keys(nb::handle batch, nb::handle places, bool trains, int64_t held,
                      bool renews) const;
  void flush(nb::handle places) const;

  // Returns the fields of MapCounts in their order.
  Sizes counts(nb::handle map, int64_t table) const;
  // The rows' entries and the candidates', and the counts. Entries are a matrix on the CPU, with a
  // row each for the keys, their last uses and their lookups.
  std::tuple<nb::object, nb::object, Sizes> read(nb::handle map, int64_t table) const;
  void write(nb::handle map, int64_t table, nb::handle rows, nb::handle candidates,
             const Sizes& counts) const;

 private:
  struct Opened {
    Storage storage;
    Storage home;
  };

  Opened open(nb::handle places) const;

  Kernels kernels_;
};

}  // namespace rowgrad::python
