#include "profile/profile.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "profile/text_file.h"
#include "tierflow/config.h"
#include "tierflow/error.h"
#include "tierflow/nvme/engine.h"

namespace tierflow {
namespace {

using Json = nlohmann::json;

constexpr const char* kVersionKey = "tierflow_profile";
constexpr int kProfileVersion = 1;
constexpr std::size_t kMostProfileBytes = 64 * kKiB;

constexpr std::array<std::pair<const char*, std::optional<double> Profile::*>, 9> kRates{{
    {"ram_bytes_per_second", &Profile::ram_bytes_per_second},
    {"adam_elements_per_second", &Profile::adam_elements_per_second},
    {"disk_read_bytes_per_second", &Profile::disk_read_bytes_per_second},
    {"disk_write_bytes_per_second", &Profile::disk_write_bytes_per_second},
    {"disk_mixed_bytes_per_second", &Profile::disk_mixed_bytes_per_second},
    {"upload_bytes_per_second", &Profile::upload_bytes_per_second},
    {"download_bytes_per_second", &Profile::download_bytes_per_second},
    {"matmul_flops_per_second", &Profile::matmul_flops_per_second},
    {"fp32_matmul_flops_per_second", &Profile::fp32_matmul_flops_per_second},
}};

template <typename... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  throw std::invalid_argument(concat("is damaged: ", parts...));
}

const Json& member(const Json& object, const char* key) {
  if (!object.contains(key)) damaged(key, " is missing");
  return object.at(key);
}

std::string text_member(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (!value.is_string()) damaged(key, " must be text");
  return value.get<std::string>();
}

std::uint64_t whole_member(const Json& object, const char* key, std::uint64_t least,
                           std::uint64_t most) {
  const Json& value = member(object, key);
  const std::uint64_t number = value.is_number_unsigned() ? value.get<std::uint64_t>() : most + 1;
  if (number < least || number > most) {
    damaged(key, " must be a whole number from ", least, " to ", most);
  }
  return number;
}

IoSettings parse_io(const Json& json) {
  IoSettings io{text_member(json, "engine"),
                whole_member(json, "block_bytes", kPageBytes, kMostBlockBytes),
                static_cast<unsigned>(whole_member(json, "depth", 1, nvme::kMaxDepth))};
  if (io.block_bytes % kPageBytes != 0) damaged("block_bytes must be a multiple of ", kPageBytes);
  if (io.engine != "auto" && std::ranges::count(kIoEngines, io.engine) == 0) {
    damaged("the engine ", std::quoted(io.engine), " is unknown");
  }
  return io;
}

Profile parse_profile(const std::string& text) {
  if (text.empty()) throw std::invalid_argument("is empty");
  if (text.find('\0') < 4) throw std::invalid_argument("is not UTF-8 text");
  Json json;
  try {
    json = Json::parse(text);
  } catch (const Json::parse_error& error) {
    damaged("it stops being JSON at byte ", error.byte);
  } catch (const Json::out_of_range&) {
    damaged("a number is too large");
  }
  if (!json.contains(kVersionKey)) throw std::invalid_argument("is not a machine profile");
  if (whole_member(json, kVersionKey, 1, 1000) != kProfileVersion) {
    throw std::invalid_argument("was written by a later version of tierflow");
  }

  Profile profile;
  const Json& machine = member(json, "machine");
  profile.machine = {
      text_member(machine, "processor"), static_cast<int>(whole_member(machine, "cores", 0, kMiB)),
      whole_member(machine, "memory_bytes", 0, kGiB * kGiB), text_member(machine, "gpu")};
  for (const auto& [key, rate] : kRates) {
    const Json& value = member(json, key);
    if (value.is_null()) continue;
    if (!value.is_number() || value.get<double>() < 1) damaged(key, " must be null, or 1 or more");
    profile.*rate = value.get<double>();
  }
  if (const Json& io = member(json, "io"); !io.is_null()) profile.io = parse_io(io);
  const Json& folders = member(json, "folders");
  if (!folders.is_array()) damaged("folders must be a list");
  for (const Json& folder : folders) {
    if (!folder.is_string()) damaged("folders must hold text");
    profile.folders.emplace_back(folder.get<std::string>());
  }
  return profile;
}

std::string read_profile_text(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string text(kMostProfileBytes + 1, '\0');
  if (file.read(text.data(), std::ssize(text))) {
    throw std::invalid_argument(
        concat("is not a machine profile: it has more than ", format_size(kMostProfileBytes)));
  }
  if (!file.eof()) {
    throw std::invalid_argument(concat("cannot be read: ", std::generic_category().message(errno)));
  }
  text.resize(file.gcount());
  return text;
}

}  // namespace

Profile read_profile(const std::filesystem::path& path) {
  try {
    return parse_profile(read_profile_text(path));
  } catch (const std::invalid_argument& error) {
    throw ConfigError(concat("the profile ", path, " ", error.what(),
                             "; `tierflow bench --profile FILE` writes one"));
  }
}

void write_profile(const Profile& profile, const std::filesystem::path& path) {
  const Machine& machine = profile.machine;
  Json json = {{kVersionKey, kProfileVersion},
               {"machine",
                {{"processor", machine.processor},
                 {"cores", machine.cores},
                 {"memory_bytes", machine.memory_bytes},
                 {"gpu", machine.gpu}}},
               {"io", nullptr},
               {"folders", Json::array()}};
  for (const auto& [key, rate] : kRates) {
    json[key] = profile.*rate ? Json(*(profile.*rate)) : Json();
  }
  if (const auto& io = profile.io) {
    json["io"] = {{"engine", io->engine}, {"block_bytes", io->block_bytes}, {"depth", io->depth}};
  }
  for (const auto& folder : profile.folders) json["folders"].push_back(folder.string());
  write_text(path, json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

std::string other_machine(const Profile& profile, const Machine& here) {
  if (same_hardware(profile.machine, here)) return {};
  return concat("was measured on another machine (", describe(profile.machine), "); this one has ",
                describe(here));
}

}  // namespace tierflow
