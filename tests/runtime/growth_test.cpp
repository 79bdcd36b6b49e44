// What a step costs for each tensor must not depend on how many there are.

#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

TEST(Growth, ThePipelineLooksAtEachJobAFewTimes) {
  constexpr std::size_t kTensors = 400;
  const TempFolder folder;
  Config config = cpu_config();
  config.nvme = {folder.path()};
  config.host_memory_bytes = kTensors * 3 * kPageBytes + 512 * kKiB;  // Half of the moments.
  const auto core = std::make_shared<Core>(config);
  Runtime runtime(core);
  const Group group{{}, runtime.add(std::vector<TensorSpec>(kTensors, {"w", 1024}))};
  runtime.step({&group, 1});
  runtime.step({&group, 1});
  runtime.synchronize();
  ASSERT_GT(runtime.stats().held_bytes[Tier::disk][Field::moment1], kTensors * kPageBytes / 4);
  EXPECT_LT(core->pipeline.looks(core->context->monitor.lock()), 24 * kTensors);
}

}  // namespace
}  // namespace tierflow::testing
