#pragma once

// Loads on RAM, in bytes read plus written. Their arguments outlive them.

#include <cstddef>
#include <span>
#include <vector>

#include "measure/timing.h"
#include "profile/machine.h"
#include "tierflow/cpu_adam/workers.h"

namespace tierflow::measure {

/// Writes each line that it has read, as an update does.
Load scale_load(const cpu_adam::Workers& workers, std::span<std::byte> memory);

/// Copies one half of `memory` to the other.
Load copy_load(const cpu_adam::Workers& workers, std::span<std::byte> memory);

/// The nodes on which this thread may run, with only the cores that it may use.
std::vector<NumaNode> usable_nodes();

/// Scales memory that the cores of `home` touched first, with a thread on each core of `user`.
double scale_across(const NumaNode& user, const NumaNode& home, std::size_t size_bytes,
                    double seconds);

}  // namespace tierflow::measure
