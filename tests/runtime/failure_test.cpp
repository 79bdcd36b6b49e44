#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/rounding.h"
#include "nvme/faults.h"
#include "nvme/temp_folder.h"
#include "runtime/gated_engine.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

const Workload kWork = Workload::uniform(4, 4 * kChunk);

Bytes expected_state() {
  Runtime runtime(cpu_config());
  return Workload(kWork).run(runtime);
}

Config on_disk(const TempFolder& folder) {
  Config config = cpu_config();
  config.nvme = {folder.path()};
  config.host_memory_bytes = kWork.least_host_bytes();
  return config;
}

TEST(Failure, BadSettingsAreNamed) {
  const auto refuses = [](const Config& config, const char* word) {
    expect_error<ConfigError>([&] { check(config); }, {word});
    expect_error<ConfigError>([&] { const Runtime runtime(config); }, {word});
  };
  refuses({.device = "gpu"}, "device=");
  refuses({.nvme = {"/no/such/folder"}}, "/no/such/folder");
  refuses({.activation_memory_bytes = 1}, "activation_memory");
  refuses({.threads = 0}, "threads=");
  refuses({.io_engine = "spdk"}, "io_engine=");
  refuses({.instruction_set = "mmx"}, "baseline");
  refuses({.chunk_elements = 1000}, "chunk_elements=");
}

TEST(Failure, ABudgetTooSmallForStateIsRefusedAndTheWeightsStay) {
  Config config = cpu_config();
  config.host_memory_bytes = kWork.least_host_bytes();
  Runtime runtime(config);
  expect_error<CapacityError>([&] { Workload(kWork).set_up(runtime); },
                              {"640.0 KiB of optimizer state", "host_memory", "nvme="});
  EXPECT_TRUE(read_all(runtime, 3, Field::weight, 8 * kChunk) ==
              make_values(DType::bf16, 4 * kChunk, 3));
}

TEST(Failure, AFullDiskIsRefusedAtTheStartAndCanBeTriedAgain) {
  const TempFolder folder;
  Runtime runtime(on_disk(folder));
  Workload work = kWork;
  {
    const FileSizeLimit limit(64 * kKiB);
    expect_error<CapacityError>([&] { work.set_up(runtime); }, {"disk tier", "KiB", "nvme="});
  }
  Workload unbroken = kWork;
  Runtime in_ram(cpu_config());
  unbroken.run(in_ram);
  for (int step = 0; step < work.steps; ++step) work.train_step(runtime);
  EXPECT_EQ(work.seen, unbroken.seen);
}

TEST(Failure, AnIoErrorReachesEveryLaterCall) {
  for (const nvme::Direction direction : {nvme::Direction::read, nvme::Direction::write}) {
    const TempFolder folder;
    auto engine = std::make_unique<GatedEngine>();
    engine->fail(direction);
    Runtime runtime(std::make_shared<Core>(on_disk(folder), Parts{nullptr, std::move(engine)}));
    expect_error<IoError>([&] { Workload(kWork).run(runtime); }, {"disk tier", "of layer"});
    EXPECT_THROW(runtime.synchronize(), IoError);
    EXPECT_THROW(static_cast<void>(runtime.step_count(0)), IoError);
    EXPECT_GE(runtime.stats().steps, 1);
  }
}

TEST(Failure, ADeviceErrorAtAnyPointIsRaisedAndNothingHangs) {
  for (std::uint64_t operation = 0; operation < 300; operation += 13) {
    SimRig rig(sim_config(kWork.least_device_bytes() * 2), {.failed_operation = operation});
    expect_error<DeviceError>([&] { Workload(kWork).run(rig.runtime); }, {"injected"});
    EXPECT_THROW(rig.runtime.synchronize(), DeviceError);
  }
}

TEST(Failure, ARefusedAllocationAtAnyPointLosesNothing) {
  Workload reference = kWork;
  Runtime cpu(cpu_config());
  reference.run(cpu);
  reference.train_step(cpu);

  int refusals = 0;
  for (std::uint64_t allocation = 0; allocation < 24; ++allocation) {
    SimRig rig(sim_config(kWork.whole_bytes() * 3 / 4));
    Workload work = kWork;
    work.run(rig.runtime);
    const Stats before = rig.runtime.stats();
    rig.device->set_faults({.refused_allocation = rig.device->counters().allocations + allocation});
    try {
      rig.runtime.add(std::vector(3, TensorSpec{"new", 8 * kChunk}));
    } catch (const CapacityError&) {
      ++refusals;
      EXPECT_EQ(rig.runtime.stats().held_bytes, before.held_bytes);
    }
    work.train_step(rig.runtime);
    EXPECT_EQ(work.seen, reference.seen) << allocation;
  }
  EXPECT_GE(refusals, 5);
}

TEST(Failure, AWindowTooSmallIsRefused) {
  Runtime none(sim_config(16 * kKiB));
  expect_error<CapacityError>([&] { none.add(kWork.tensors); }, {"layer0", "device_memory"});

  Runtime one(sim_config(kWork.least_device_bytes()));
  Workload(kWork).set_up(one);
  const std::vector<RecordId> both{1, 2};
  expect_error<CapacityError>([&] { static_cast<void>(one.acquire(both)); },
                              {"64.0 KiB", "layer1, layer2", "32.0 KiB", "device_memory"});
  EXPECT_TRUE(std::ranges::equal(one.acquire(std::span(both).first(1))[0],
                                 make_values(DType::bf16, 4 * kChunk, 1)));
}

TEST(Failure, RefusedPinningCostsOneNoteAndNoBitsAndNoCopyHoldsTheMonitor) {
  const TempFolder folder;
  for (const bool with_disk : {false, true}) {
    Config config = sim_config(kWork.least_device_bytes());
    if (with_disk) {
      config.nvme = {folder.path()};
      config.host_memory_bytes = kWork.least_host_bytes_on_disk(true) + 12 * kChunk;
    }
    SimRig rig(config, {.refuse_pinning = true});
    // Hangs, and so fails, in a thread that holds it.
    rig.device->on_copy = [monitor = &rig.core->context->monitor](auto&&...) {
      static_cast<void>(monitor->lock());
    };
    EXPECT_TRUE(Workload(kWork).run(rig.runtime) == expected_state());
    EXPECT_EQ(rig.runtime.stats().notes.size(), 1);
  }
}

TEST(Failure, ACudaCardThatCannotBeUsedIsRefusedOrLeftWithTheReason) {
  if (dlsym(RTLD_DEFAULT, "fake_gpu_kernels") == nullptr) GTEST_SKIP() << "needs the stand-in GPU";
  // NOLINTBEGIN(concurrency-mt-unsafe): no runtime is alive meanwhile
  for (const auto& [setting, value, cause] :
       {std::array{"FAKE_GPU_DRIVER", "11080", "driver is too old"},
        std::array{"FAKE_GPU_CAPABILITY", "70", "it is too old"}}) {
    setenv(setting, value, 1);
    expect_error<ConfigError>([] { const Runtime runtime(Config{.device = "cuda"}); }, {cause});
    const Stats stats = Runtime(Config()).stats();
    unsetenv(setting);
    EXPECT_EQ(stats.device, "cpu");
    ASSERT_EQ(stats.notes.size(), 1);
    EXPECT_NE(stats.notes[0].find(cause), std::string::npos) << stats.notes[0];
  }
  setenv("FAKE_GPUS", "2", 1);
  setenv("FAKE_GPU_TAKEN_BYTES", "1024GiB", 1);
  expect_error<ConfigError>([] { const Runtime runtime(Config{.device = "cuda:1"}); },
                            {"cuda:1 is full"});
  unsetenv("FAKE_GPUS");
  unsetenv("FAKE_GPU_TAKEN_BYTES");
  // NOLINTEND(concurrency-mt-unsafe)
}

TEST(Failure, AForkedChildGetsAnErrorAndExits) {
  auto runtime = std::make_unique<Runtime>(cpu_config());
  Workload(kWork).run(*runtime);
  const pid_t child = fork();
  if (child == 0) {
    try {
      read_all(*runtime, 0, Field::weight, 2);
    } catch (const UsageError&) {
      runtime.reset();
      _exit(0);
    }
    _exit(1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tierflow::testing
