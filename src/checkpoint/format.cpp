#include "checkpoint/format.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "base/checksum.h"
#include "base/text.h"
#include "tierflow/config.h"
#include "tierflow/error.h"

namespace tierflow::format {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr int kMostDepth = 8;
constexpr std::size_t kMostDimensions = 64;
constexpr std::uint64_t kMostTensorBytes = std::uint64_t{1} << 56;
constexpr std::size_t kHexDigits = 16;
constexpr std::string_view kSealStart = R"({"checksum":")";
constexpr std::string_view kFilePrefix = "tierflow-";
constexpr std::string_view kMetadata = "__metadata__";

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw CheckpointError(concat(parts...));
}

std::string to_hex(std::uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(kHexDigits), value);
}

std::uint64_t from_hex(const Json& json) {
  const auto& text = json.get_ref<const std::string&>();
  std::uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (to_hex(value) != text) refuse("holds a malformed checksum");
  return value;
}

/// The library would convert negative numbers and fractions.
std::uint64_t whole(const Json& json) {
  if (!json.is_number_unsigned()) refuse("holds a size or an offset that is not a whole number");
  return json.get<std::uint64_t>();
}

void check_size(std::size_t size_bytes) {
  if (size_bytes <= kMostTextBytes) return;
  refuse("needs more than the ", format_size(kMostTextBytes), " of JSON that the format allows");
}

/// Before parsing, which would take gigabytes for a text of brackets.
void check_depth(std::string_view text) {
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char next = text[i];
    if (next == '"') quoted = !quoted;
    if (quoted) {
      i += next == '\\' ? 1 : 0;
    } else if (next == ']' || next == '}') {
      --depth;
    } else if ((next == '[' || next == '{') && ++depth > kMostDepth) {
      refuse("nests deeper than the ", kMostDepth, " levels that the format allows");
    }
  }
}

template <typename Read>
auto parse(std::string_view text, const Read& read) {
  check_size(text.size());
  check_depth(text);
  try {
    return read(Json::parse(text));
  } catch (const Json::parse_error& error) {
    refuse("is truncated or damaged: it is not JSON at byte ", error.byte);
  } catch (const Json::exception&) {
    refuse("is damaged, or is not tierflow's: an entry is missing or of the wrong type");
  }
}

std::string dump(const Json& json) {
  try {
    std::string text = json.dump();
    check_size(text.size() + kPageBytes);
    return text;
  } catch (const Json::type_error&) {
    refuse("would hold a key that is not UTF-8");
  }
}

Tensor parse_tensor(const std::string& key, const Json& json, std::size_t first_byte,
                    const File& file) {
  Tensor tensor{key, {json.at("dtype").get<std::string>()}};
  for (const Json& size : json.at("shape").get_ref<const Json::array_t&>()) {
    tensor.info.shape.push_back(whole(size));
  }
  tensor.size_bytes = size_bytes(tensor.info);
  const std::uint64_t first = whole(json.at("data_offsets").at(0));
  const std::uint64_t end = whole(json.at("data_offsets").at(1));
  if (first > end || end > file.size_bytes - first_byte) {
    refuse("places ", key, " outside the file");
  }
  tensor.first_byte = first_byte + first;
  if (end - first != tensor.size_bytes || tensor.first_byte % element_bytes(tensor.info) != 0) {
    refuse("gives ", key, " a place that does not suit its shape and type");
  }
  if (!file.checksums.contains(key)) refuse("holds ", key, ", which the manifest does not list");
  tensor.checksum = file.checksums.at(key);
  return tensor;
}

}  // namespace

std::string key_of(const std::string& record_key, Field moment) {
  return concat(record_key, '/', name(moment));
}

std::string step_key_of(const std::string& record_key) { return record_key + "/step"; }

std::string_view name_of(DType type) {
  if (type == DType::fp32) return "F32";
  return type == DType::bf16 ? "BF16" : "F16";
}

std::size_t element_bytes(const TensorInfo& info) {
  static const std::map<std::string_view, std::size_t> kSizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto known = kSizes.find(info.dtype);
  if (known == kSizes.end()) refuse("has a tensor of the unknown type ", info.dtype.substr(0, 20));
  return known->second;
}

std::uint64_t size_bytes(const TensorInfo& info) {
  if (info.shape.size() > kMostDimensions) refuse("has a tensor with too many dimensions");
  std::uint64_t bytes = element_bytes(info);
  bool empty = false;
  for (const std::uint64_t size : info.shape) {
    if (size > kMostTensorBytes / bytes) refuse("has a tensor that is too large");
    bytes *= std::max<std::uint64_t>(size, 1);
    empty |= size == 0;
  }
  return empty ? 0 : bytes;
}

std::string file_name(std::uint64_t generation, std::size_t index) {
  return concat(kFilePrefix, generation, '-', std::setfill('0'), std::setw(5), index,
                ".safetensors");
}

std::uint64_t generation_of(std::string_view name) {
  if (!name.starts_with(kFilePrefix)) return 0;
  const char* end = name.data() + name.size();
  std::uint64_t generation = 0;
  std::size_t index = 0;
  const char* dash = std::from_chars(name.data() + kFilePrefix.size(), end, generation).ptr;
  if (dash != end) std::from_chars(dash + 1, end, index);
  return generation < kMostTensorBytes && name == file_name(generation, index) ? generation : 0;
}

std::string make_header(std::vector<Tensor>& tensors) {
  Json json{{kMetadata, {{"format", "pt"}}}};
  std::uint64_t offset = 0;
  for (Tensor& tensor : tensors) {
    if (tensor.key == kMetadata) refuse("cannot hold a tensor named ", kMetadata);
    tensor.first_byte = offset;
    offset += tensor.size_bytes;
    json[tensor.key] = {{"dtype", tensor.info.dtype},
                        {"shape", tensor.info.shape},
                        {"data_offsets", {tensor.first_byte, offset}}};
  }
  std::string header = std::string(kLengthBytes, '\0') + dump(json);
  header.resize(round_up(header.size(), kPageBytes), ' ');
  const std::uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  for (Tensor& tensor : tensors) tensor.first_byte += header.size();
  return header;
}

std::size_t header_bytes(std::string_view start, const File& file) {
  if (start.size() < kLengthBytes || file.size_bytes < kLengthBytes) refuse("has no header");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > file.size_bytes - kLengthBytes) refuse("is damaged: its header leaves the file");
  check_size(length);
  return kLengthBytes + length;
}

std::vector<Tensor> parse_header(std::string_view header, const File& file) {
  if (header_bytes(header, file) != header.size() || checksum_of(header) != file.header_checksum) {
    refuse("is damaged, or from another checkpoint: its header does not match its checksum");
  }
  std::vector<Tensor> tensors = parse(header.substr(kLengthBytes), [&](const Json& json) {
    std::vector<Tensor> found;
    for (const auto& [key, entry] : json.get_ref<const Json::object_t&>()) {
      if (key != kMetadata) found.push_back(parse_tensor(key, entry, header.size(), file));
    }
    return found;
  });
  if (tensors.size() != file.checksums.size()) refuse("lacks a tensor that the manifest lists");

  std::ranges::sort(tensors, {}, [](const Tensor& tensor) {
    return std::tuple(tensor.first_byte, tensor.size_bytes);
  });
  std::uint64_t end = header.size();
  for (const Tensor& tensor : tensors) {
    if (tensor.first_byte != end) refuse("has a gap or an overlap before ", tensor.key);
    end += tensor.size_bytes;
  }
  if (end != file.size_bytes) refuse("has bytes after its last tensor");
  return tensors;
}

std::string make_manifest(const std::vector<File>& files) {
  Json json{{"checksum", to_hex(0)},
            {"format", "tierflow"},
            {"version", kVersion},
            {"files", Json::array()}};
  for (const File& file : files) {
    Json tensors = Json::object();
    for (const auto& [key, checksum] : file.checksums) tensors[key] = to_hex(checksum);
    json["files"].push_back({{"name", file.name},
                             {"bytes", file.size_bytes},
                             {"header", to_hex(file.header_checksum)},
                             {"tensors", std::move(tensors)}});
  }
  return sealed(dump(json));
}

std::vector<File> parse_manifest(std::string_view text) {
  return parse(text, [&](const Json& json) {
    if (json.at("format") != "tierflow") refuse("is damaged, or is not tierflow's");
    if (const std::uint64_t version = whole(json.at("version")); version != kVersion) {
      refuse("has format version ", version, ", and this tierflow reads version ", kVersion,
             version > kVersion ? "; upgrade it" : "");
    }
    if (!text.starts_with(kSealStart) || sealed(std::string(text)) != text) {
      refuse("is damaged or was edited: it does not match its checksum");
    }
    std::vector<File> files;
    std::set<std::string> names;
    for (const Json& entry : json.at("files").get_ref<const Json::array_t&>()) {
      File& file = files.emplace_back(File{entry.at("name").get<std::string>(),
                                           whole(entry.at("bytes")), from_hex(entry.at("header"))});
      if (generation_of(file.name) == 0 || !names.insert(file.name).second) {
        refuse("lists ", entry.at("name").dump(-1, ' ', true).substr(0, 200),
               ", which is not the name of a file of its own inside the checkpoint");
      }
      for (const auto& [key, checksum] : entry.at("tensors").get_ref<const Json::object_t&>()) {
        file.checksums[key] = from_hex(checksum);
      }
    }
    return files;
  });
}

bool is_sound(std::string_view text) {
  try {
    parse_manifest(text);
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

bool is_later(std::string_view text) {
  try {
    return parse(text, [](const Json& json) { return whole(json.at("version")) > kVersion; });
  } catch (const CheckpointError&) {
    return false;
  }
}

std::string sealed(std::string text) {
  const std::size_t rest = kSealStart.size() + kHexDigits;
  if (text.size() < rest) return text;
  const std::string seal = to_hex(checksum_of(std::string_view(text).substr(rest)));
  return text.replace(kSealStart.size(), kHexDigits, seal);
}

std::uint64_t checksum_of(std::string_view text) {
  return Checksum().add(std::as_bytes(std::span(text))).value();
}

}  // namespace tierflow::format
