#include "checkpoint/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr unsigned kQueueDepth = 16;

template <typename Call>
auto retried(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

void throw_file_error(std::string_view action, const std::filesystem::path& path, int error) {
  throw CheckpointError(
      concat("cannot ", action, ' ', path.string(), ": ", std::generic_category().message(error)));
}

OpenFile::OpenFile(std::filesystem::path path, int flags) : path_(std::move(path)) {
  // Without O_NONBLOCK, a pipe in a file's place would hang here.
  const int at_first = (flags & ~O_DIRECT) | O_CLOEXEC | O_NONBLOCK;
  descriptor_ = retried([&] { return open(path_.c_str(), at_first, 0666); });
  if (descriptor_ < 0) throw_file_error((flags & O_CREAT) != 0 ? "create" : "open", path_, errno);
  if (fcntl(descriptor_, F_SETFL, flags & O_DIRECT) != 0) fcntl(descriptor_, F_SETFL, 0);
}

OpenFile::OpenFile(OpenFile&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::uint64_t OpenFile::size_bytes() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) throw_file_error("read", path_, errno);
  if (!S_ISREG(status.st_mode)) throw CheckpointError(path_.string() + " is not a regular file");
  return status.st_size;
}

template <typename Call>
void OpenFile::transfer(std::string_view action, std::size_t size_bytes, const Call& call) const {
  for (std::size_t done = 0; done < size_bytes;) {
    ssize_t count = retried([&] { return call(done); });
    if (count < 0 && errno == EINVAL) {
      fcntl(descriptor_, F_SETFL, 0);
      count = retried([&] { return call(done); });
    }
    if (count <= 0) throw_file_error(action, path_, count < 0 ? errno : EIO);
    done += count;
  }
}

void OpenFile::read(std::uint64_t first_byte, std::span<std::byte> values) const {
  transfer("read", values.size(), [&](std::size_t done) {
    return pread(descriptor_, &values[done], values.size() - done,
                 static_cast<off_t>(first_byte + done));
  });
}

void OpenFile::write(std::uint64_t first_byte, std::span<const std::byte> values) const {
  transfer("write", values.size(), [&](std::size_t done) {
    return pwrite(descriptor_, &values[done], values.size() - done,
                  static_cast<off_t>(first_byte + done));
  });
}

void OpenFile::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) {
    throw_file_error("write", path_, errno);
  }
}

std::string OpenFile::read_text(std::size_t size_bytes) const {
  std::string text(size_bytes, '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::unique_ptr<nvme::Engine> FileSystem::make_engine() {
  try {
    return nvme::make_engine(io_engine_, kQueueDepth).engine;
  } catch (const std::system_error& error) {
    throw CheckpointError(concat(error.what(), "; change io_engine="));
  }
}

void FileSystem::make_folder(const Path& path) {
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) throw_file_error("create", path, errno);
}

OpenFile FileSystem::create(const Path& path, std::uint64_t size_bytes) {
  OpenFile file(path, O_WRONLY | O_CREAT | O_EXCL | O_DIRECT);
  const auto length = static_cast<off_t>(size_bytes);
  if (retried([&] { return fallocate(file.descriptor(), 0, 0, length); }) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    throw_file_error("write", path, errno);
  }
  return file;
}

void FileSystem::finish(OpenFile& file) {
  if (retried([&] { return fsync(file.descriptor()); }) != 0) {
    throw_file_error("sync", file.path(), errno);
  }
  file.close();
}

void FileSystem::remove(const Path& path) {
  if (std::remove(path.c_str()) != 0 && errno != ENOENT) throw_file_error("remove", path, errno);
}

void FileSystem::sync_folder(const Path& path) {
  const OpenFile folder(path, O_RDONLY | O_DIRECTORY);
  // The answers of file systems that have no such step, because their names are durable at once.
  constexpr std::array kDeclined{EINVAL, EOPNOTSUPP, ENOSYS, EBADF, EACCES, EPERM};
  if (retried([&] { return fsync(folder.descriptor()); }) != 0 &&
      std::ranges::count(kDeclined, errno) == 0) {
    throw_file_error("sync", path, errno);
  }
}

}  // namespace tierflow
