#pragma once

#include <unistd.h>

#include <fstream>
#include <iterator>

#include "checkpoint/format.h"
#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {

namespace fs = std::filesystem;

/// Syncs nothing, for tests that keep the power on.
class QuickFiles : public FileSystem {
 public:
  QuickFiles() : FileSystem("auto") {}

  void finish(OpenFile& file) override { file.close(); }
  void sync_folder(const Path& /*path*/) override {}
};

inline std::shared_ptr<Core> make_core(const Config& config, Parts parts = {}) {
  if (!parts.files) parts.files = std::make_shared<QuickFiles>();
  return std::make_shared<Core>(config, std::move(parts));
}

inline std::vector<NamedRecord> names_of(const Workload& work) {
  std::vector<NamedRecord> names;
  names.reserve(work.tensors.size());
  for (RecordId id = 0; id < work.tensors.size(); ++id) {
    names.push_back({work.tensors[id].name, id, {work.tensors[id].elements}});
  }
  return names;
}

/// All that a checkpoint keeps.
inline Bytes state_of(Runtime& runtime, const Workload& work) {
  Bytes state;
  for (RecordId id = 0; id < work.tensors.size(); ++id) {
    const TensorSpec& tensor = work.tensors[id];
    for (const Field field : {Field::weight, Field::remainder, Field::moment1, Field::moment2}) {
      const std::size_t each = field_bytes(field, tensor.dtype, tensor.gradient_dtype);
      const Bytes bytes = read_all(runtime, id, field, each * tensor.elements);
      state.insert(state.end(), bytes.begin(), bytes.end());
    }
    state.push_back(static_cast<std::byte>(runtime.step_count(id)));
  }
  return state;
}

/// A step after which no gradient is left, since a checkpoint keeps none.
inline void whole_step(Runtime& runtime, Workload& work) {
  work.train_step(runtime);
  for (RecordId id = 0; id < work.tensors.size(); ++id) runtime.clear(id, Field::gradient);
}

inline Bytes saved_state(const fs::path& path, const Workload& work) {
  Runtime runtime(make_core(cpu_config()));
  runtime.add(work.tensors);
  runtime.load(Checkpoint(path), names_of(work));
  return state_of(runtime, work);
}

/// Either device, with budgets from the least up.
inline Config any_placement(const Workload& work, const TempFolder& swap, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto extra = [&] { return random() % 3 == 0 ? 0 : random() % (work.whole_bytes() + 1); };
  const bool discrete = random() % 3 != 0;
  Config config = discrete ? sim_config(work.least_device_bytes() + extra(), seed) : cpu_config();
  config.nvme = {swap.path()};
  config.host_memory_bytes =
      work.least_host_bytes_on_disk(discrete) + extra() + (discrete ? 0 : work.whole_bytes() / 2);
  config.sim.max_delay_seconds = 10e-6;
  return config;
}

inline std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void write_file(const fs::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

inline std::map<std::string, std::string> read_folder(const fs::path& path) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::directory_iterator(path)) {
    files[entry.path().filename()] = read_file(entry);
  }
  return files;
}

}  // namespace tierflow::testing
