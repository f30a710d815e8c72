// Finds a second HIP runtime in the process. torch's wheels bring their own, which the loader takes
// for ours only if its major version is the same. Two runtimes do not order their streams' work.
#pragma once

#include <link.h>

#include <string>
#include <string_view>
#include <vector>

#include "rowgrad/error.hpp"

namespace rowgrad::detail::hip {

struct LoadedRuntime {
  std::string path;
  std::string soname;  // which has the major version, where torch's file name has none
};

inline std::string soname_of(const dl_phdr_info& library) {
  ElfW(Addr) strings = 0, offset = 0;
  for (int index = 0; index < library.dlpi_phnum; ++index) {
    const ElfW(Phdr)& segment = library.dlpi_phdr[index];
    if (segment.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + segment.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
      if (entry->d_tag == DT_SONAME) offset = entry->d_un.d_val;
    }
  }
  if (strings == 0 || offset == 0) return "";
  // Only some loaders relocate the entry.
  if (strings < library.dlpi_addr) strings += library.dlpi_addr;
  return reinterpret_cast<const char*>(strings + offset);
}

// Lists the runtimes without calling any, since a call would start its driver.
inline std::vector<LoadedRuntime> loaded_runtimes() {
  std::vector<LoadedRuntime> found;
  const auto visit = [](dl_phdr_info* library, size_t, void* list) {
    // Other libraries are skipped by name, since the addresses of a prelinked vDSO would mislead
    // soname_of.
    if (std::string(library->dlpi_name).find("amdhip64") == std::string::npos) return 0;
    const std::string soname = soname_of(*library);
    if (soname.rfind("libamdhip64", 0) == 0)
      static_cast<std::vector<LoadedRuntime>*>(list)->push_back({library->dlpi_name, soname});
    return 0;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

// Says what is wrong and what to do about it, or "". `major` is the version that this build is for.
inline std::string clash_of_runtimes(int major) {
  const std::vector<LoadedRuntime> loaded = loaded_runtimes();
  for (const LoadedRuntime& other : loaded) {
    const LoadedRuntime& first = loaded.front();
    if (other.soname == first.soname) continue;
    return join("two HIP runtimes are loaded, and neither would wait for the other's work: ",
                first.path, " (", first.soname, ") and ", other.path, " (", other.soname,
                "). rowgrad was built for ROCm ", major, "; install a torch for ROCm ", major,
                ", or install the other runtime's ROCm and build rowgrad with it in ROCM_PATH");
  }
  return "";
}

}  // namespace rowgrad::detail::hip
