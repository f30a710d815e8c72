// The compiled parts of FileArray and PinnedArray.
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "gpu/vendor_runtime.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/files.hpp"
#include "runtime/mapped_file.hpp"

namespace rowgrad::detail {
namespace {

// A marker is an empty file that exists from before the first write until after the last sync, so
// one that is left over shows that a writer died. It lies beside the file, and not beside a link to
// it.
std::string marker_of(const std::string& path) {
  std::error_code error;
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(path, error);
  return (error ? path : resolved.string()) + ".open";
}

// Returns false if it was there already.
bool place_marker(const std::string& marker) {
  const int descriptor = open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0 && errno != EEXIST) throw_file_error(errno, "create", marker);
  if (descriptor >= 0) close(descriptor);
  return descriptor >= 0;
}

}  // namespace

ArrayFile::ArrayFile(const std::string& path, int64_t bytes, FileMode mode) {
  require(mode <= FileMode::recover, "FileArray: the mode is ", static_cast<int>(mode),
          ", but must be create, open or recover");
  const std::string marker = marker_of(path);
  bool has_marked = false;
  try {
    file_ = std::make_shared<MappedFile>(path, bytes, mode == FileMode::create, [&] {
      has_marked = place_marker(marker);
      if (!has_marked && mode == FileMode::open) {
        throw Error(ErrorKind::unavailable,
                    join("'", path, "' was not closed, so it may hold part of a step; restore a ",
                         "copy, or go on from what is there with FileMode::recover"));
      }
      sync_folder_of(std::filesystem::absolute(marker).string());
    });
  } catch (...) {
    if (has_marked) unlink(marker.c_str());
    throw;
  }
}

// A destructor cannot throw, so a failure is printed. The marker then stays.
ArrayFile::~ArrayFile() {
  try {
    close();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rowgrad: warning: %s\n", error.what());
  }
}

void* ArrayFile::data() const { return file_ ? file_->data() : nullptr; }

int64_t ArrayFile::bytes() const { return file_ ? file_->bytes() : 0; }

void ArrayFile::grow(int64_t bytes) {
  require(file_ != nullptr, "FileArray: it has no file, so it cannot grow");
  file_->grow(bytes);
}

void ArrayFile::sync() const {
  require(file_ != nullptr, "FileArray: it has no file to sync");
  file_->sync();
}

void ArrayFile::close() {
  const std::shared_ptr<MappedFile> file = std::move(file_);
  if (!file || file->is_inherited()) return;
  file->sync();
  if (!file->is_at_its_path()) return;
  const std::string marker = marker_of(file->path());
  if (unlink(marker.c_str()) == 0) return sync_folder_of(marker);
  if (errno != ENOENT) throw_file_error(errno, "remove", marker);
}

// The host can address the ordinary memory of every back end that is not a vendor's.
const Memory& pinned_memory(const Context& context) {
  const Memory& memory = backend_for(context).memory();
  const auto* const runtime = dynamic_cast<const gpu::VendorRuntime*>(&memory);
  return runtime != nullptr ? runtime->pinned() : memory;
}

}  // namespace rowgrad::detail
