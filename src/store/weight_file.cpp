#include "store/weight_file.h"

#include <fcntl.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

/// As `statfs` names them: ext4, XFS, Btrfs, F2FS, ZFS, bcachefs, overlayfs, tmpfs, SquashFS,
/// EROFS, exFAT and NTFS.
constexpr std::array<std::uint32_t, 12> kLocalFileSystems{
    0xEF53,     0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0xCA451A4E,
    0x794C7630, 0x01021994, 0x73717368, 0xE0F5E1E2, 0x2011BAB0, 0x7366746E};

/// The time of the last change of status is left out, since a new name changes it too.
bool same_contents(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino && one.st_size == other.st_size &&
         one.st_mtim.tv_sec == other.st_mtim.tv_sec && one.st_mtim.tv_nsec == other.st_mtim.tv_nsec;
}

/// Returns an errno value, or 0.
int read_fully(int file, std::uint64_t offset_bytes, std::span<std::byte> values) {
  while (!values.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(file, values.data(), values.size(), static_cast<off_t>(offset_bytes)));
    if (count <= 0) return count == 0 ? EIO : errno;
    offset_bytes += count;
    values = values.subspan(count);
  }
  return 0;
}

}  // namespace

bool is_local_file(const std::filesystem::path& path) {
  struct statfs status {};
  return statfs(path.c_str(), &status) == 0 &&
         std::ranges::count(kLocalFileSystems, static_cast<std::uint32_t>(status.f_type)) > 0;
}

WeightFile::Descriptor::Descriptor(const std::filesystem::path& path, int flags)
    : number(open(path.c_str(), O_RDONLY | O_CLOEXEC | flags)) {}

WeightFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

WeightFile::WeightFile(std::filesystem::path path)
    : path_(std::move(path)),
      buffered_(path_, O_NONBLOCK),  // A named pipe would wait for its writer.
      direct_(path_, O_DIRECT | O_NONBLOCK),
      for_engine_(buffered_.number) {
  const auto refuse = [&](const std::string& reason) {
    throw CheckpointError(concat("cannot read weights from ", path_.string(), ": ", reason));
  };
  if (buffered_.number < 0 || fstat(buffered_.number, &opened_) != 0) {
    refuse(std::generic_category().message(errno));
  }
  if (!S_ISREG(opened_.st_mode)) refuse("it is not a file");
  fcntl(buffered_.number, F_SETFL, 0);
  tail_.resize(size_bytes() % kPageBytes);
  if (const int error = read_fully(buffered_.number, size_bytes() - tail_.size(), tail_)) {
    refuse(std::generic_category().message(error));
  }

  // Some file systems take the flag and refuse the transfers.
  alignas(kPageBytes) std::array<std::byte, kPageBytes> page{};
  struct stat other {};
  if (fstat(direct_.number, &other) == 0 && same_contents(other, opened_) &&
      fcntl(direct_.number, F_SETFL, O_DIRECT) == 0 && read_fully(direct_.number, 0, page) == 0) {
    for_engine_ = direct_.number;
  }
}

bool WeightFile::changed() const {
  struct stat now {};
  return fstat(buffered_.number, &now) != 0 || !same_contents(now, opened_);
}

bool WeightFile::is_at(const std::filesystem::path& path) const {
  struct stat now {};
  return stat(path.c_str(), &now) == 0 && same_contents(now, opened_);
}

// A write sets the file's time before it sets any byte, so a check after a read misses none.
std::exception_ptr WeightFile::failure(int error) const {
  if (changed()) {
    return std::make_exception_ptr(
        IoError(concat(path_.string(), " has changed since the model was loaded from it; ",
                       "restore it, and resume from saved state")));
  }
  if (error == 0) return nullptr;
  return std::make_exception_ptr(IoError(concat("reading ", path_.string(),
                                                " failed: ", std::generic_category().message(error),
                                                "; check the drive, and resume from saved state")));
}

void WeightFile::read(std::uint64_t offset_bytes, std::span<std::byte> values) const {
  values = values.first(std::min<std::uint64_t>(values.size(), spare(size_bytes(), offset_bytes)));
  if (const auto error = failure(read_fully(buffered_.number, offset_bytes, values))) {
    std::rethrow_exception(error);
  }
}

/// The file's pages go to the caller's, and one more to `next` if the range reaches into it. The
/// second request follows the first, so that nothing is ever shared between threads.
struct WeightFile::Read {
  void finish(int error) {
    if (error == 0 && (shift_bytes > 0 || filled_bytes < pages.size())) {
      const std::size_t kept_bytes = spare(filled_bytes, shift_bytes);
      std::memmove(pages.data(), pages.data() + shift_bytes, kept_bytes);
      const auto rest = std::span(next).subspan(filled_bytes == 0 ? shift_bytes : 0);
      std::memcpy(pages.data() + kept_bytes, rest.data(),
                  std::min(rest.size(), pages.size() - kept_bytes));
    }
    std::exchange(done, nullptr)(file->failure(error));
  }

  alignas(kPageBytes) std::array<std::byte, kPageBytes> next{};
  std::shared_ptr<const WeightFile> file;
  std::span<std::byte> pages;
  std::size_t shift_bytes = 0;
  std::size_t filled_bytes = 0;
  std::function<void(std::exception_ptr)> done;
};

void WeightFile::submit(nvme::Engine& engine, std::uint64_t offset_bytes,
                        std::span<std::byte> pages,
                        std::function<void(std::exception_ptr)> done) const {
  const std::uint64_t first_byte = round_down(offset_bytes, kPageBytes);
  const std::uint64_t whole_bytes = size_bytes() - tail_.size();
  const auto read = std::make_shared<Read>();
  read->file = shared_from_this();
  read->pages = pages;
  read->shift_bytes = offset_bytes - first_byte;
  read->filled_bytes = std::min<std::uint64_t>(pages.size(), spare(whole_bytes, first_byte));
  read->done = std::move(done);

  const std::uint64_t next_byte = first_byte + read->filled_bytes;
  if (next_byte >= whole_bytes) std::ranges::copy(tail_, read->next.begin());
  const bool reads_next = next_byte < whole_bytes && read->shift_bytes > 0;
  const auto after_pages = [this, &engine, read, reads_next, next_byte](std::error_code code) {
    if (code || !reads_next) return read->finish(code.value());
    engine.submit({nvme::Direction::read, for_engine_, next_byte, read->next,
                   [read](std::error_code last) { read->finish(last.value()); }});
  };
  engine.submit({nvme::Direction::read, for_engine_, first_byte, pages.first(read->filled_bytes),
                 after_pages});
}

}  // namespace tierflow
