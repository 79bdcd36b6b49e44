#include "device/device.h"

#include <charconv>
#include <iomanip>
#include <optional>

#include "base/text.h"
#include "device/backends.h"
#include "device/sim_device.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

std::optional<int> cuda_index(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda") return 0;
  if (!name.starts_with(kPrefix)) return std::nullopt;
  int index = 0;
  const char* last = name.data() + name.size();
  const auto [end, status] = std::from_chars(name.data() + kPrefix.size(), last, index);
  if (status != std::errc{} || end != last || index < 0) return std::nullopt;
  return index;
}

}  // namespace

void Device::copy(Route route, std::span<std::byte> to, std::span<const std::byte> from) {
  const Stream stream = route == Route::upload ? upload_stream() : download_stream();
  Stamp start = on_copy ? stamp(stream) : nullptr;
  route == Route::upload ? start_upload(to, from) : start_download(to, from);
  if (on_copy) on_copy(route, std::move(start), stamp(stream), from.size());
}

std::string resolve_device(const std::string& name) {
  if (name == "cpu" || name == "sim") return name;
  if (name == "auto") return probe_cuda().gpus > 0 ? "cuda:0" : "cpu";
  const std::optional<int> index = cuda_index(name);
  if (!index) {
    throw ConfigError(concat("device=", std::quoted(name),
                             R"( is unknown; use "auto", "cpu", "cuda", "cuda:N" or "sim")"));
  }
  const CudaProbe probe = probe_cuda();
  if (probe.gpus == 0) {
    throw ConfigError(concat("device=", std::quoted(name), ": ", probe.why_none,
                             R"(; pass device="cpu" to train without a GPU)"));
  }
  if (*index >= probe.gpus) {
    throw ConfigError(concat("device=", std::quoted(name), ": this process sees ", probe.gpus,
                             " GPU(s); use an index below that"));
  }
  return concat("cuda:", *index);
}

std::string gpu_trouble(std::optional<int> index) {
  const CudaProbe probe = probe_cuda();
  std::string why = probe.gpus == 0 && (index || probe.driver_is_old) ? probe.why_none : "";
  try {
    if (index && probe.gpus > 0) make_cuda_device(*index);
  } catch (const ConfigError& error) {
    why = error.what();
  }
  return why.empty() ? why : "training is on the CPU, because " + why;
}

std::string bus_address(const std::string& name) {
  const std::optional<int> index = cuda_index(resolve_device(name));
  return index ? cuda_bus_address(*index) : std::string();
}

std::unique_ptr<Device> make_device(const Config& config, cpu_adam::InstructionSet set) {
  const std::string name = resolve_device(config.device);
  if (name == "sim") return std::make_unique<SimDevice>(config.sim, set);
  if (const auto index = cuda_index(name)) return make_cuda_device(*index);
  return make_cpu_device(set, config.threads.value_or(0));
}

}  // namespace tierflow
