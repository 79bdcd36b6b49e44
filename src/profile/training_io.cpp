#include "profile/training_io.h"

#include <sys/stat.h>

#include <algorithm>
#include <system_error>

#include "base/text.h"
#include "tierflow/error.h"
#include "tierflow/nvme/engine.h"

namespace tierflow {
namespace {

/// A folder that has gone since cannot be told apart.
bool may_share_disk(const std::filesystem::path& left, const std::filesystem::path& right) {
  struct stat one {};
  struct stat other {};
  return stat(left.c_str(), &one) != 0 || stat(right.c_str(), &other) != 0 ||
         one.st_dev == other.st_dev;
}

}  // namespace

TrainingIo training_io(const Config& config) {
  TrainingIo io{{.engine = config.io_engine}};
  if (config.profile.empty()) return io;
  const Profile profile = read_profile(config.profile);
  const std::string subject = concat("the profile ", config.profile, " ");
  if (const std::string difference = other_machine(profile); !difference.empty()) {
    throw ConfigError(
        concat(subject, difference,
               "; write one here with `tierflow bench --profile FILE`, or pass none"));
  }
  if (config.nvme.empty()) return io;
  if (!profile.io) {
    io.notes.push_back(subject + "measured no disk, so I/O keeps its default settings");
    return io;
  }

  io.settings = *profile.io;
  for (const std::filesystem::path& folder : config.nvme) {
    const auto measured = [&](const auto& other) { return may_share_disk(folder, other); };
    if (std::ranges::any_of(profile.folders, measured)) continue;
    io.notes.push_back(concat(subject, "was measured on another file system than that of ", folder,
                              ", which its settings may not suit"));
  }
  if (config.io_engine != "auto") {
    io.settings.engine = config.io_engine;
    return io;
  }
  // A container may refuse the engine that its host was measured with.
  try {
    nvme::make_engine(io.settings.engine, io.settings.depth);
  } catch (const std::system_error& error) {
    io.notes.push_back(concat(subject, "names an engine that is absent here: ", error.what()));
    io.settings.engine = "auto";
  }
  return io;
}

}  // namespace tierflow
