#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/rounding.h"
#include "device/sim_device.h"
#include "runtime/core.h"
#include "tierflow/runtime.h"

namespace tierflow::testing {

using Bytes = std::vector<std::byte>;

/// Those that a caller may read.
inline constexpr auto kOpenFields = std::span(kFields).first<5>();
inline constexpr std::size_t kChunk = cpu_adam::kBlockElements;
inline constexpr std::size_t kActivationBytes = 128 * kKiB;

/// Finite values of either sign near 1, that depend on `seed` alone.
Bytes make_values(DType type, std::size_t elements, std::uint64_t seed);
Bytes read_all(Runtime& runtime, RecordId id, Field field, std::size_t size_bytes);
std::uint64_t total(const PerField<std::uint64_t>& bytes);

/// A made-up training run. Each gradient depends on every weight byte that was leased before it,
/// so one stale read changes all later results.
struct Workload {
  /// A model and a loop drawn from `seed`, with every feature likely to appear.
  static Workload draw(std::uint64_t seed);
  /// Equal bf16 layers, and a plain loop with recomputation.
  static Workload uniform(std::size_t layers, std::size_t elements);

  /// Adds, fills and reserves the tensors.
  void set_up(Runtime& runtime);
  void train_step(Runtime& runtime);
  /// All of the above, and then every byte of state and all that the loop saw.
  Bytes run(Runtime& runtime);

  /// What the tensors take whole, and the least budgets that they train in without tiles. That of
  /// the host keeps weights and gradients in RAM.
  [[nodiscard]] std::uint64_t whole_bytes() const;
  [[nodiscard]] std::uint64_t least_host_bytes(std::size_t chunk_elements = kChunk) const;
  [[nodiscard]] std::uint64_t least_device_bytes() const;
  /// The least `host_memory` with a disk, for which weights and gradients go there too.
  [[nodiscard]] std::uint64_t least_host_bytes_on_disk(bool discrete) const;

  std::vector<TensorSpec> tensors;
  Hyperparameters hyper;
  int steps = 3;
  int micro_batches = 1;
  bool recompute = true;
  bool irregular = false;  ///< Changing order, tied and unused weights, and access between steps.
  bool pairs = false;      ///< Some ops take two weights.
  bool stashes = false;    ///< Activations are saved, if the runtime has `kActivationBytes`.
  bool updates_apart = false;  ///< Each record has an `update` of its own.
  bool clip = true;
  int streams = 1;
  std::function<void(Runtime&)> before_use;
  std::function<void(Runtime&)> before_step;
  std::mt19937_64 random;
  std::uint64_t seen = 0;

 private:
  struct Saved {
    Bytes values;
    std::optional<StashId> stash;
  };

  Saved save(Runtime& runtime);
  void recall(Runtime& runtime, const Saved& saved);
  bool chance(unsigned one_in) { return irregular && random() % one_in == 0; }
  Stream any_stream() { return Stream{random() % streams}; }
  void use(Runtime& runtime, RecordId id);
  void micro_batch(Runtime& runtime, std::vector<RecordId>& touched);
  void meddle(Runtime& runtime);
};

/// A runtime on a `sim` device that the test can still reach.
struct SimRig {
  explicit SimRig(const Config& config, const SimFaults& faults = {});

  SimDevice* device = nullptr;
  std::shared_ptr<Core> core;
  Runtime runtime;
};

Config sim_config(std::uint64_t device_bytes, std::uint64_t seed = 0);
Config cpu_config();

/// The quick count, or the one in an environment variable.
inline std::uint64_t rounds(const char* variable, std::uint64_t quick) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): nothing sets it
  return value == nullptr ? quick : std::stoull(value);
}

template <typename Exception, typename Body>
void expect_error(const Body& body, std::initializer_list<const char*> words) {
  try {
    body();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Exception& error) {
    for (const char* word : words) {
      EXPECT_NE(std::string(error.what()).find(word), std::string::npos) << error.what();
    }
  }
}

}  // namespace tierflow::testing
