#include "runtime/mapped_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "rowgrad/error.hpp"

namespace rowgrad::detail {
namespace {

// Linux cuts a longer request down to the disk's read-ahead, which is seldom less.
constexpr uintptr_t longest_request = 128 << 10;

std::string absolute(const std::string& path) {
  require(!path.empty() && path.find('\0') == std::string::npos, "the path '", path.c_str(),
          "' is empty or holds a null character");
  std::error_code error;
  std::string result = std::filesystem::absolute(path, error).string();
  if (error) throw_file_error(error.value(), "find", path);
  return result;
}

int64_t size_of_file(int descriptor, const std::string& path) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) throw_file_error(errno, "examine", path);
  require(S_ISREG(status.st_mode), "'", path, "' is not a regular file");
  return status.st_size;
}

// Reserves the disk's space for a file of this size, and returns 0 or an errno.
int allocate_blocks(int descriptor, int64_t bytes) {
#ifdef __APPLE__
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return errno;
  if (bytes <= status.st_size) return 0;
  fstore_t store{F_ALLOCATEALL, F_PEOFPOSMODE, 0, bytes - status.st_size, 0};
  const bool done = fcntl(descriptor, F_PREALLOCATE, &store) != -1;
  return done && ftruncate(descriptor, bytes) == 0 ? 0 : errno;
#else
  return posix_fallocate(descriptor, 0, bytes);
#endif
}

}  // namespace

int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

void ask_for_pages(uintptr_t first, int64_t bytes) {
  const uintptr_t end = first + bytes, page = page_bytes();
  const uintptr_t most = std::max(longest_request, page);
  for (uintptr_t at = first - first % page; at < end; at += most) {
    madvise(reinterpret_cast<void*>(at), std::min(most, end - at), MADV_WILLNEED);
  }
}

void sync_folder_of(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path().string();
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) throw_file_error(errno, "open", folder);
  const int error = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // Some file systems cannot sync a folder.
  if (error != 0 && error != EINVAL) throw_file_error(error, "sync", folder);
}

void throw_file_error(int number, const std::string& action, const std::string& path) {
  throw Error(ErrorKind::unavailable,
              join("cannot ", action, " '", path, "': ", std::generic_category().message(number)));
}

MappedFile::MappedFile(const std::string& path, int64_t bytes, bool creates,
                       const std::function<void()>& once_locked)
    : path_(absolute(path)),
      process_(getpid()),
      descriptor_(open(path_.c_str(), O_RDWR | O_CLOEXEC | (creates ? O_CREAT | O_EXCL : 0), 0666)),
      bytes_(bytes) {
  if (descriptor_ < 0) throw_file_error(errno, creates ? "create" : "open", path_);
  try {
    lock();
    const int64_t found = size_of_file(descriptor_, path_);
    require(creates || found == bytes, "'", path_, "' has ", found, " bytes, but needs ", bytes);
    if (once_locked) once_locked();
    reserve(bytes);  // a copy of a file may have holes
    data_ = map(bytes);
  } catch (...) {
    if (creates) unlink(path_.c_str());
    release();
    throw;
  }
}

bool MappedFile::is_inherited() const { return getpid() != process_; }

bool MappedFile::is_at_its_path() const {
  struct stat own {};
  struct stat named {};
  return fstat(descriptor_, &own) == 0 && stat(path_.c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

void MappedFile::grow(int64_t bytes) {
  require(bytes >= bytes_, "'", path_, "' can only grow, not go from ", bytes_, " bytes to ",
          bytes);
  std::byte* larger = nullptr;
  try {
    reserve(bytes);
    larger = map(bytes);
  } catch (...) {
    // A reservation that fails may have lengthened the file.
    if (ftruncate(descriptor_, bytes_) != 0) throw_file_error(errno, "restore the size of", path_);
    throw;
  }
  if (data_ != nullptr) munmap(data_, bytes_);
  data_ = larger;
  bytes_ = bytes;
}

void MappedFile::sync() const {
  if ((data_ != nullptr && msync(data_, bytes_, MS_SYNC) != 0) || fsync(descriptor_) != 0) {
    sync_error_ = errno;
  }
  if (sync_error_ != 0) throw_file_error(sync_error_, "sync", path_);
}

void MappedFile::let_go(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && count <= bytes_ - first, count, " bytes from ", first,
          " are not in '", path_, "'");
  const int64_t lead = first % page_bytes();
  // A disconnected mapping is private, so dropping its pages would undo what was written to them.
  if (count > 0 && descriptor_ >= 0) madvise(data_ + first - lead, count + lead, MADV_DONTNEED);
}

void MappedFile::disconnect() {
  if (descriptor_ < 0) return;
  constexpr int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
  if (data_ != nullptr &&
      mmap(data_, bytes_, PROT_READ | PROT_WRITE, flags, descriptor_, 0) == MAP_FAILED) {
    throw_file_error(errno, "unmap", path_);
  }
  unlock();
}

void MappedFile::lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return;
  if (errno != EWOULDBLOCK) throw_file_error(errno, "lock", path_);
  throw Error(ErrorKind::unavailable,
              join("'", path_, "' is open already, in this process or another"));
}

// Without reserved space, a full disk would raise SIGBUS in the midst of an update.
void MappedFile::reserve(int64_t bytes) const {
  int error = bytes > 0 ? EINTR : 0;
  while (error == EINTR) error = allocate_blocks(descriptor_, bytes);
  if (error != 0) throw_file_error(error, join("reserve ", bytes, " bytes for"), path_);
}

std::byte* MappedFile::map(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) throw_file_error(errno, join("map ", bytes, " bytes of"), path_);
  // Read-ahead would fetch rows that nobody wants, and may make large folios, of which one changed
  // row writes back the whole.
  madvise(data, bytes, MADV_RANDOM);
  return static_cast<std::byte*>(data);
}

// Closing alone would leave the lock with any forked child, such as a data loader's worker.
void MappedFile::unlock() noexcept {
  if (descriptor_ < 0) return;
  if (!is_inherited()) flock(descriptor_, LOCK_UN);
  close(std::exchange(descriptor_, -1));
}

void MappedFile::release() noexcept {
  if (data_ != nullptr) munmap(data_, bytes_);
  unlock();
}

}  // namespace rowgrad::detail
