#pragma once

#include <string>
#include <vector>

#include "profile/profile.h"
#include "tierflow/config.h"

namespace tierflow {

struct TrainingIo {
  IoSettings settings;
  std::vector<std::string> notes;  ///< Where the profile does not fit this run.
};

/// The profile's I/O settings, or the defaults without one. An `io_engine` given by name stays.
/// Throws `ConfigError` if the profile is damaged or from another machine.
TrainingIo training_io(const Config& config);

}  // namespace tierflow
