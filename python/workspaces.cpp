#include "workspaces.hpp"

#include <algorithm>

namespace rowgrad::python {
namespace {

// A fresh workspace on the CPU costs a page fault for every page, so a few are kept, in order of
// size. Torch's allocator does that for a GPU. The GIL guards the list, which is never freed.
std::vector<Tensor>& spare_workspaces() {
  static auto* const spares = new std::vector<Tensor>;
  return *spares;
}
constexpr size_t most_spares = 4;

}  // namespace

Tensor take_workspace(const Device& device, int64_t bytes) {
  if (!device.is_cpu()) return device.empty({bytes}, Element::byte);
  std::vector<Tensor>& spares = spare_workspaces();
  const auto fits = std::find_if(spares.begin(), spares.end(),
                                 [&](const Tensor& spare) { return spare.size() >= bytes; });
  if (fits == spares.end()) return device.make("allocate", {bytes + bytes / 8}, Element::byte);
  Tensor spare = std::move(*fits);
  spares.erase(fits);
  return spare;
}

// The largest are kept. Freeing a tensor may pass the GIL on, so that comes last.
void give_back(Tensor workspace) {
  std::vector<Tensor>& spares = spare_workspaces();
  const auto larger = std::find_if(spares.begin(), spares.end(), [&](const Tensor& spare) {
    return spare.size() >= workspace.size();
  });
  spares.insert(larger, std::move(workspace));
  if (spares.size() <= most_spares) return;
  const Tensor smallest = std::move(spares.front());
  spares.erase(spares.begin());
}

void drop_spare_workspaces() { std::vector<Tensor>().swap(spare_workspaces()); }

}  // namespace rowgrad::python
