#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/rounding.h"
#include "tierflow/checkpoint.h"

/// The text of a checkpoint's manifest and headers. Pure functions, which throw `CheckpointError`
/// with the cause alone.
namespace tierflow::format {

inline constexpr std::uint64_t kVersion = 1;
inline constexpr std::string_view kManifestName = "tierflow-checkpoint.json";
inline constexpr std::string_view kSpareName = "tierflow-checkpoint.new";
inline constexpr std::size_t kMostTextBytes = 32 * kMiB;
inline constexpr std::size_t kLengthBytes = 8;

struct Tensor {
  std::string key;
  TensorInfo info;
  std::uint64_t first_byte = 0;  ///< In its file.
  std::uint64_t size_bytes = 0;
  std::uint64_t checksum = 0;
};

struct File {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::uint64_t header_checksum = 0;
  std::map<std::string, std::uint64_t> checksums;
};

/// The keys of a record's state.
std::string key_of(const std::string& record_key, Field moment);
std::string step_key_of(const std::string& record_key);

std::string_view name_of(DType type);
std::size_t element_bytes(const TensorInfo& info);
std::uint64_t size_bytes(const TensorInfo& info);

std::string file_name(std::uint64_t generation, std::size_t index);
/// 0 for a name that no checkpoint uses.
std::uint64_t generation_of(std::string_view file_name);

/// A safetensors header with its length in front, for the tensors in this order. Sets their places.
std::string make_header(std::vector<Tensor>& tensors);
/// The size of the header that starts with these `kLengthBytes`.
std::size_t header_bytes(std::string_view start, const File& file);
/// The tensors in the order in which they lie, which fill the rest of the file.
std::vector<Tensor> parse_header(std::string_view header, const File& file);

std::string make_manifest(const std::vector<File>& files);
std::vector<File> parse_manifest(std::string_view text);
/// Whether `parse_manifest` takes it.
bool is_sound(std::string_view text);
/// Whether this is a manifest of a later version, sound or not.
bool is_later(std::string_view text);
/// Sets the checksum that a manifest holds of itself.
std::string sealed(std::string text);

std::uint64_t checksum_of(std::string_view text);

}  // namespace tierflow::format
