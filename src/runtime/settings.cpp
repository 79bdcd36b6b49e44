#include "runtime/settings.h"

#include <iomanip>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "memory/cgroups.h"
#include "memory/system_memory.h"
#include "profile/training_io.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr std::size_t kMostChunkElements = 64 * kMiB;
constexpr int kMostThreads = 4096;
constexpr std::uint64_t kLeastActivationBytes = 64 * kKiB;

cpu_adam::InstructionSet instruction_set(const std::string& wanted) {
  std::string names = "\"auto\"";
  for (const cpu_adam::InstructionSet set : cpu_adam::supported_instruction_sets()) {
    if (wanted == "auto" || wanted == name(set)) return set;
    names += concat(", ", std::quoted(name(set)));
  }
  throw ConfigError(concat("instruction_set=", std::quoted(wanted),
                           " is not available; this machine has ", names));
}

void check_values(const Config& config) {
  if (config.threads && (*config.threads < 1 || *config.threads > kMostThreads)) {
    throw ConfigError(concat("threads=", *config.threads, " must be from 1 to ", kMostThreads));
  }
  const std::size_t chunk = config.chunk_elements.value_or(cpu_adam::kBlockElements);
  if (chunk == 0 || chunk % cpu_adam::kBlockElements != 0 || chunk > kMostChunkElements) {
    throw ConfigError(concat("chunk_elements=", chunk, " must be a multiple of ",
                             cpu_adam::kBlockElements, ", up to ", kMostChunkElements));
  }
  if (const std::uint64_t bytes = config.activation_memory_bytes;
      bytes != 0 && bytes < kLeastActivationBytes) {
    throw ConfigError(concat("activation_memory is ", format_size(bytes), ", and must be at least ",
                             format_size(kLeastActivationBytes)));
  }
  const std::string& engine = config.io_engine;
  if (engine != "auto" && engine != "io_uring" && engine != "libaio" && engine != "threads") {
    throw ConfigError(concat("io_engine=", std::quoted(engine),
                             R"( is unknown; use "auto", "io_uring", "libaio" or "threads")"));
  }
  // With a folder, the disk reads the profile. Without, a bad one is still refused.
  if (config.nvme.empty()) training_io(config);
  const SimConfig& sim = config.sim;
  if (!(sim.max_delay_seconds >= 0 && sim.max_delay_seconds <= 60 &&
        sim.link_bytes_per_second >= 1)) {
    throw ConfigError(
        "sim: max_delay_seconds must be from 0 to 60, and link_bytes_per_second 1 or more");
  }
}

}  // namespace

void check(const Config& config) {
  check_values(config);
  instruction_set(config.instruction_set);
  resolve_device(config.device);
  if (!config.nvme.empty()) {
    Ledger ledger;
    const Disk disk(config, nullptr, ledger);
  }
}

int default_threads(int cores, const std::string& device) {
  return cores > 2 && resolve_device(device) != "cpu" ? cores - 1 : cores;
}

std::unique_ptr<Context> make_context(Config config, Parts parts) {
  check_values(config);
  const cpu_adam::InstructionSet set = instruction_set(config.instruction_set);
  std::string trouble;
  if (config.device == "auto" && !parts.device) {
    trouble = gpu_trouble(resolve_device("auto") == "cpu" ? std::nullopt : std::optional(0));
    if (!trouble.empty()) config.device = "cpu";
  }
  auto context = std::make_unique<Context>(
      set, config.threads.value_or(default_threads(usable_cores(), config.device)));
  if (!trouble.empty()) context->ledger.note_once(trouble);
  context->device = parts.device ? std::move(parts.device) : make_device(config, set);
  if (!config.trace.empty()) {
    context->tracer = std::make_unique<Tracer>(config.trace, *context->device);
    context->monitor.on_stall = [tracer = context->tracer.get()](Awaited awaited) {
      tracer->host_stalls();
      return std::make_shared<Tracer::Scope>(tracer, Lane::stall, name(awaited));
    };
  }
  if (!config.nvme.empty()) {
    context->disk = std::make_unique<Disk>(config, std::move(parts.engine), context->ledger,
                                           context->tracer.get());
  }
  return context;
}

Budgets make_budgets(const Config& config, Context& context) {
  Budgets budgets;
  const SystemMemory memory = read_system_memory();
  budgets.host_bytes =
      config.host_memory_bytes.value_or(default_host_bytes(memory.available_bytes));
  // The process's own memory counts, since the tensors that are handed over get freed.
  if (const std::uint64_t most = memory.available_bytes + memory.own_bytes;
      budgets.host_bytes > most) {
    context.ledger.note_once(concat("host_memory is ", format_size(budgets.host_bytes),
                                    ", but the system has only ", format_size(most),
                                    " to give, so that is the budget; TIERFLOW_RAM states the size "
                                    "of RAM that grows with use"));
    budgets.host_bytes = most;
  }
  budgets.activation_bytes = config.activation_memory_bytes;
  budgets.has_disk = context.disk != nullptr;
  budgets.chunk_follows_budget = !config.chunk_elements;
  budgets.chunk_elements =
      config.chunk_elements.value_or(default_chunk_elements(budgets.host_bytes));

  Device& device = *context.device;
  budgets.discrete = device.discrete();
  budgets.device_granule_bytes = device.granule_bytes();
  if (device.discrete()) {
    // The other half is for activations, unless the caller reports what they take.
    budgets.device_bytes = config.device_memory_bytes.value_or(device.free_bytes() / 2);
  }
  // The pools for activations are taken at once, so they must be known to fit.
  if (budgets.activation_bytes > 0) make_plan(std::vector<Demand>{{"none yet"}}, budgets);
  return budgets;
}

}  // namespace tierflow
