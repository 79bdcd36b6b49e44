#include "checkpoint/files.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

template <typename Parse>
auto naming(const std::filesystem::path& path, const Parse& parse) {
  try {
    return parse();
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat(path.string(), ' ', error.what()));
  }
}

std::optional<std::string> read_if_there(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::exists(path, error) && !error) return std::nullopt;
  const OpenFile file(path, O_RDONLY);
  return file.read_text(std::min(file.size_bytes(), format::kMostTextBytes + 1));
}

}  // namespace

std::optional<Manifest> find_manifest(const std::filesystem::path& folder) {
  const std::optional<std::string> text = read_if_there(folder / format::kManifestName);
  const std::optional<std::string> spare = read_if_there(folder / format::kSpareName);
  if (spare && format::is_sound(*spare) &&
      (!text || text == spare || !(format::is_sound(*text) || format::is_later(*text)))) {
    return Manifest{*spare, true};
  }
  return text ? std::optional(Manifest{*text}) : std::nullopt;
}

bool is_checkpoint(const std::filesystem::path& folder) {
  return find_manifest(folder).has_value();
}

void CheckpointFiles::Tensor::check(std::uint64_t found_checksum) const {
  if (found_checksum == checksum) return;
  throw CheckpointError(
      concat(file->buffered.path().string(), " is damaged: ", key, " does not match its checksum"));
}

CheckpointFiles::CheckpointFiles(const std::filesystem::path& folder) : folder_(folder) {
  const std::optional<Manifest> manifest = find_manifest(folder);
  if (!manifest) {
    throw CheckpointError(concat("there is no tierflow checkpoint at ", folder.string(),
                                 ", which would be a folder with ", format::kManifestName,
                                 "; a first save that was cut short leaves none"));
  }
  const auto parse = [&] { return format::parse_manifest(manifest->text); };
  for (const format::File& file : naming(folder / format::kManifestName, parse)) {
    open(file);
  }
}

void CheckpointFiles::open(const format::File& listed) {
  const std::filesystem::path path = folder_ / listed.name;
  const File& file =
      files_.emplace_back(File{{path, O_RDONLY}, {path, O_RDONLY | O_DIRECT}, listed.size_bytes});
  if (const std::uint64_t size = file.buffered.size_bytes(); size != listed.size_bytes) {
    throw CheckpointError(concat(path.string(),
                                 size < listed.size_bytes ? " is truncated" : " grew", ": it has ",
                                 size, " bytes, and was saved with ", listed.size_bytes));
  }
  // This drops direct I/O where it needs more than a page's alignment.
  alignas(kPageBytes) std::array<std::byte, kPageBytes> page{};
  if (file.size_bytes >= page.size()) file.direct.read(0, page);
  const std::string start =
      file.buffered.read_text(std::min(file.size_bytes, format::kLengthBytes));
  const std::string header =
      file.buffered.read_text(naming(path, [&] { return format::header_bytes(start, listed); }));
  for (auto& parsed : naming(path, [&] { return format::parse_header(header, listed); })) {
    const Tensor& tensor = tensors_.emplace_back(Tensor{std::move(parsed), &file});
    if (!by_key_.emplace(tensor.key, &tensor).second) {
      throw CheckpointError(concat(path.string(), " holds ", tensor.key, " a second time"));
    }
    infos_.emplace(tensor.key, tensor.info);
  }
}

const CheckpointFiles::Tensor* CheckpointFiles::find(const std::string& key) const {
  const auto entry = by_key_.find(key);
  return entry == by_key_.end() ? nullptr : entry->second;
}

const CheckpointFiles::Tensor& CheckpointFiles::at(const std::string& key) const {
  if (const Tensor* tensor = find(key)) return *tensor;
  throw CheckpointError(concat(folder_.string(), " lacks ", key, ", so it is another model's"));
}

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : files_(std::make_shared<CheckpointFiles>(folder)) {}

const std::map<std::string, TensorInfo>& Checkpoint::tensors() const { return files_->infos(); }

void Checkpoint::read(const std::string& key, std::span<std::byte> values) const {
  const CheckpointFiles::Tensor& tensor = files_->at(key);
  if (values.size() != tensor.size_bytes) {
    throw UsageError(concat(key, " has ", tensor.size_bytes, " bytes, not ", values.size()));
  }
  tensor.file->buffered.read(tensor.first_byte, values);
  tensor.check(Checksum().add(values).value());
}

}  // namespace tierflow
