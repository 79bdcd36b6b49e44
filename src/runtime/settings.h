#pragma once

#include <memory>

#include "checkpoint/file_system.h"
#include "plan/plan.h"
#include "store/context.h"
#include "tierflow/config.h"

namespace tierflow {

/// Stand-ins for what a `Config` names. Tests inject faults through them.
struct Parts {
  std::unique_ptr<Device> device;
  std::unique_ptr<nvme::Engine> engine;
  std::shared_ptr<FileSystem> files;
};

/// Checks `config`, and starts the device, the disk and the workers. Throws `ConfigError`.
std::unique_ptr<Context> make_context(Config config, Parts parts);

/// The rest is for the trainer.
constexpr std::uint64_t default_host_bytes(std::uint64_t available_bytes) {
  return available_bytes / 4 * 3;
}

/// Beside a GPU, one core is for the thread that launches its kernels. Of two, that would halve the
/// update, which that thread mostly waits for.
int default_threads(int cores, const std::string& device);

/// Fills in the budgets that `config` leaves open, from what is free now.
Budgets make_budgets(const Config& config, Context& context);

}  // namespace tierflow
