// Scratch for the library's calls. All of it needs the GIL.
#pragma once

#include "tensors.hpp"

namespace rowgrad::python {

// Returns a workspace of at least so many bytes.
Tensor take_workspace(const Device& device, int64_t bytes);
// Keeps a workspace on the CPU for the next call.
void give_back(Tensor workspace);
void drop_spare_workspaces();

}  // namespace rowgrad::python
