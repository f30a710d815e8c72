#include "files.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <rowgrad/files.hpp>

#include "kernels.hpp"
#include "runtime/mapped_file.hpp"

namespace rowgrad::python {

using detail::MappedFile;

// One batch's call of a PageFetcher. It has passed the checks, so another thread can run it.
class Fetch {
 public:
  // The kernels are for the kind of optimizer whose state follows the weight in `files`.
  static PageFetcher fetcher_for(const Kernels& kernels, const std::vector<MappedFile*>& files) {
    detail::require(!files.empty() && files.size() <= 1 + detail::max_states &&
                        std::count(files.begin(), files.end(), nullptr) == 0,
                    "a fetcher takes the files of a weight and its state");
    Storage storage{{files[0]->data(), files[0]->bytes()}};
    for (int state_index = 0; state_index + 1 < detail::count_of(files); ++state_index) {
      const MappedFile& file = *files[state_index + 1];
      detail::state_in(storage, state_index) = {reinterpret_cast<float*>(file.data()),
                                                file.bytes() / 4};
    }
    return {kernels.context(), kernels.tables_, storage};
  }

  Fetch(const Kernels& kernels, PageFetcher fetcher, nb::handle batch)
      : fetcher_(std::move(fetcher)),
        given_(kernels.labelled([&] { return kernels.take_batch(kernels.context(), batch); })),
        batch_(given_.open()) {}
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;

  int64_t run(bool trains) const { return fetcher_.fetch(batch_, trains); }

 private:
  PageFetcher fetcher_;
  GivenBatch given_;
  Batch batch_;  // points into given_
};

void bind_files(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  const auto address = [](const MappedFile& file) {
    return reinterpret_cast<Address>(file.data());
  };
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<const std::string&, int64_t, bool>())
      .def_prop_ro("address", address)
      .def("is_inherited", &MappedFile::is_inherited)
      .def("is_at_its_path", &MappedFile::is_at_its_path)
      .def("sync", &MappedFile::sync, unlocked)
      .def("let_go", &MappedFile::let_go, unlocked)
      .def("disconnect", &MappedFile::disconnect);
  module.def("ask_for_pages", detail::ask_for_pages, unlocked);
  module.def("sync_folder_of", detail::sync_folder_of, unlocked);
  nb::class_<PageFetcher>(module, "PageFetcher")
      .def("__init__",
           [](PageFetcher* self, const Kernels& kernels, const std::vector<MappedFile*>& files) {
             new (self) PageFetcher(Fetch::fetcher_for(kernels, files));
           });
  nb::class_<Fetch>(module, "Fetch")
      .def(nb::init<const Kernels&, PageFetcher, nb::handle>())
      .def("run", &Fetch::run, unlocked);
}

}  // namespace rowgrad::python
