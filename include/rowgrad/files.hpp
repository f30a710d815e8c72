// Tables that are larger than the device: in a file, or in host memory that a GPU can reach.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "rowgrad/batch.hpp"
#include "rowgrad/context.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

/// How a FileArray finds its file.
enum class FileMode : uint8_t {
  create,   ///< Makes a new file of zeros. It must not exist.
  open,     ///< Opens a file of this size that its last writer closed.
  recover,  ///< Opens it even if its last writer died. It may then hold part of a step.
};

namespace detail {

class MappedFile;

// A FileArray without its type.
class ArrayFile {
 public:
  ArrayFile() = default;
  ArrayFile(const std::string& path, int64_t bytes, FileMode mode);
  ArrayFile(ArrayFile&& other) noexcept { file_.swap(other.file_); }
  ArrayFile& operator=(ArrayFile&& other) noexcept {
    const ArrayFile replaced(std::move(*this));
    file_.swap(other.file_);
    return *this;
  }
  ~ArrayFile();

  void* data() const;
  int64_t bytes() const;
  void grow(int64_t bytes);
  void sync() const;
  void close();

 private:
  std::shared_ptr<MappedFile> file_;
};

// The memory that both the host and the Context's device can address.
const Memory& pinned_memory(const Context& context);

}  // namespace detail

/// An array in a file, for the back ends that use the host's memory.
///
/// The file holds the elements and nothing else. Its space is reserved on the disk, and it is
/// locked against other FileArrays. It can be moved but not copied. A failure of the file system is
/// an Error of the kind `unavailable`.
template <class T>
class FileArray {
 public:
  /// Makes an empty array without a file.
  FileArray() = default;
  /// Maps the file at `path`, which has or gets `size` elements.
  FileArray(const std::string& path, int64_t size, FileMode mode)
      : file_(path, detail::array_bytes<T>(size, "FileArray"), mode) {}

  /// Returns the address of the first element.
  T* data() { return static_cast<T*>(file_.data()); }
  /// Returns that address for reading.
  const T* data() const { return static_cast<const T*>(file_.data()); }
  /// Returns the number of elements.
  int64_t size() const { return file_.bytes() / int64_t{sizeof(T)}; }

  /// Appends zeros up to `new_size` elements, which moves data(). A failure changes nothing.
  void grow(int64_t new_size) { file_.grow(detail::array_bytes<T>(new_size, "FileArray")); }
  /// Returns when all that has been written is on the disk.
  void sync() const { file_.sync(); }
  /// Syncs, marks the file as closed, and leaves this array empty. So does the destructor, but that
  /// can only print a failure.
  void close() { file_.close(); }

 private:
  detail::ArrayFile file_;
};

/// An array in host memory that the Context's device can reach, for MapOptions::home. On a GPU it
/// is pinned. Wait for the stream before the host reads or writes it.
template <class T>
class PinnedArray {
 public:
  /// Makes an empty array.
  PinnedArray() = default;
  /// Allocates `size` zeros.
  PinnedArray(const Context& context, int64_t size)
      : allocation_(detail::pinned_memory(context), context,
                    detail::array_bytes<T>(size, "PinnedArray")) {}

  /// Returns the address of the first element.
  T* data() { return static_cast<T*>(allocation_.data()); }
  /// Returns that address for reading.
  const T* data() const { return static_cast<const T*>(allocation_.data()); }
  /// Returns the number of elements.
  int64_t size() const { return allocation_.bytes() / int64_t{sizeof(T)}; }

 private:
  detail::Allocation allocation_;
};

/// Asks the system for all of a batch's pages at once, where a kernel would wait for each in turn.
///
/// It is for tables in a FileArray, on a back end that uses the host's memory. It never touches the
/// buffers, so it changes no result. Build another if they move.
class PageFetcher {
 public:
  /// Makes one for the batches that forward() takes, in which a keyed or cached table's ids are
  /// slots. The state in `storage` may be left out.
  PageFetcher(const Context& context, const Tables& tables, const Storage& storage);
  /// Makes one for the home of cached tables. It takes the batches that map_keys() takes.
  static PageFetcher of_home(const Context& context, const Tables& tables, const Storage& home);

  /// Asks for the pages of the batch's rows, and with `trains` for those of their state. Returns
  /// how many pages it asked for.
  ///
  /// It passes over bad ids and offsets, and does not allocate. It waits only while the disk's
  /// queue is full. Any thread may call it at any time, so the next batch's pages can be read
  /// during this one's step.
  int64_t fetch(const Batch& batch, bool trains = true) const;

 private:
  struct State;

  explicit PageFetcher(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace rowgrad
