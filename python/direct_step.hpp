// An optimizer's step over consecutive ordinary parameters on the CPU, in one call and with no
// plan.
#pragma once

#include <optional>
#include <vector>

#include "core/direct.hpp"
#include "kernels.hpp"

namespace rowgrad::python {

class DirectStep {
 public:
  // `group` is a _kernels.DirectGroup.
  explicit DirectStep(const nb::tuple& group)
      : group_{group[0], group[1], group[2], group[3], group[4],
               group[5], group[6], group[7], group[8]} {}
  DirectStep(const DirectStep&) = delete;
  DirectStep& operator=(const DirectStep&) = delete;

  // Takes the group's parameters from `first` on, with every check, and changes none. Returns the
  // position of the first that needs a Reduction and an Update instead. A faulty parameter is left
  // to those too, since they have the error messages.
  size_t take(size_t first);
  void run() const;

 private:
  struct Group {
    nb::object parameters, first_index, settings, rate, clamp, state_names, states, kernels,
        kernels_and_state;
  };

  bool take_parameter(nb::handle parameter, size_t position);
  std::pair<const Kernels*, nb::object> kernels_and_state(const Tensor& weight, size_t position);
  nb::object state_of(nb::handle parameter);
  bool take_storage(const Kernels& kernels, nb::handle state, detail::DirectUpdate& update);
  bool take_rows(const Tensor& weight, const Tensor& values, const std::optional<Tensor>& indices,
                 detail::DirectUpdate& update);
  void validate(const Kernels& kernels, detail::DirectUpdate& update);

  Group group_;
  Py_ssize_t next_state_ = 0;  // where state_of looks first in the dict of states
  // These are set for the first parameter that is taken.
  const detail::DirectBackend* backend_ = nullptr;
  Context context_;
  Optimizer optimizer_;
  Step step_;

  std::vector<detail::DirectUpdate> updates_;
  nb::list parameters_;
  std::vector<nb::object> kept_;  // what the updates point into
  std::vector<Sizes> ids_;        // copies, so that no other thread can change what has passed
};

// Whether the first row of a sparse tensor's indices, on the CPU, is strictly ascending.
bool has_ascending_rows(nb::handle indices);

}  // namespace rowgrad::python
