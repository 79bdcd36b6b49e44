// The device kernels give the bits of `cpu_adam`, wherever they run.

#include <gtest/gtest.h>

#include <stdexcept>
#include <vector>

#include "cpu_adam/small_moments.h"
#include "kernels/runner.h"
#include "tierflow/cpu_adam/cpu_adam.h"

namespace tierflow::kernels {
namespace {

using namespace cpu_adam::testing;
using cpu_adam::Accumulation;
using cpu_adam::kBlockElements;
using cpu_adam::Summary;
using cpu_adam::Update;

constexpr auto kCpu = cpu_adam::InstructionSet::baseline;

struct NoRoom {};

/// Copies of host buffers in the runner's memory, aligned alike and between guard bytes. Each
/// starts with `idle_elements` zeros that the host buffer lacks.
class Mirrors {
 public:
  explicit Mirrors(std::size_t idle_elements = 0) : idle_elements_(idle_elements) {}

  std::span<std::byte> add(std::span<std::byte> host, std::size_t bytes_each) {
    if (host.empty()) return {};
    const std::size_t shift = reinterpret_cast<std::uintptr_t>(host.data()) % guard_.size();
    const std::size_t size_bytes = idle_elements_ * bytes_each + host.size();
    runner::Memory memory = runner::allocate(shift + size_bytes + 2 * guard_.size());
    if (!memory) throw NoRoom();
    const std::span device(memory.get() + guard_.size() + shift, size_bytes);
    runner::upload(device.data() - guard_.size(), guard_);
    runner::upload(device.last(host.size()).data(), host);
    runner::upload(device.data() + size_bytes, guard_);
    mirrors_.push_back({std::move(memory), device, host});
    return device;
  }

  void copy_back() const {
    std::vector<std::byte> found(guard_.size());
    for (const auto& [memory, device, host] : mirrors_) {
      runner::download(host, device.last(host.size()).data());
      for (const std::byte* guard :
           {device.data() - guard_.size(), device.data() + device.size()}) {
        runner::download(found, guard);
        EXPECT_TRUE(found == guard_) << "a write went outside " << device.size() << " bytes";
      }
    }
  }

 private:
  struct Mirror {
    runner::Memory memory;
    std::span<std::byte> device;
    std::span<std::byte> host;
  };

  std::size_t idle_elements_;
  std::vector<std::byte> guard_ = std::vector(Buffer::kGuardBytes, std::byte{Buffer::kGuard});
  std::vector<Mirror> mirrors_;
};

void expect_same_update(Tensor& tensor, std::size_t idle_elements = 0) {
  Tensor expected = tensor;
  cpu_adam::update(kCpu, expected.arguments());

  Mirrors mirrors(idle_elements);
  Update device = tensor.settings;
  device.weight = mirrors.add(tensor.weight.bytes(), element_bytes(device.weight_type));
  device.remainder = mirrors.add(tensor.remainder.bytes(), remainder_bytes(device.weight_type));
  device.moment1 = mirrors.add(tensor.moment1.bytes(), sizeof(float));
  device.moment2 = mirrors.add(tensor.moment2.bytes(), sizeof(float));
  device.gradient = mirrors.add(tensor.gradient.bytes(), element_bytes(device.gradient_type));
  runner::update(device, idle_elements);
  mirrors.copy_back();
  EXPECT_EQ(tensor.difference(expected), "");
}

/// Merges into `summary`, as the kernel does.
void expect_same_accumulation(Gradients& gradients, Summary& summary,
                              std::size_t idle_elements = 0) {
  Gradients expected = gradients;
  Summary expected_summary = summary;
  expected_summary.merge(cpu_adam::accumulate(kCpu, expected.arguments()));

  Mirrors mirrors(idle_elements);
  Mirrors result;
  Accumulation device = gradients.settings;
  device.total = mirrors.add(gradients.total.bytes(), element_bytes(device.total_type));
  device.incoming = mirrors.add(gradients.incoming.bytes(), element_bytes(device.incoming_type));
  const auto device_summary = result.add(std::as_writable_bytes(std::span(&summary, 1)), 0);
  runner::accumulate(device, reinterpret_cast<Summary*>(device_summary.data()), idle_elements);
  mirrors.copy_back();
  result.copy_back();
  EXPECT_EQ(gradients.difference(expected), "");
  EXPECT_TRUE(summary == expected_summary)
      << summary.sum_of_squares() << " against " << expected_summary.sum_of_squares() << " for "
      << gradients.total.elements() << " elements";
}

class Kernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = runner::obstacle(); !obstacle.empty()) {
      GTEST_SKIP() << obstacle;
    }
  }

  Random random_;
};

INSTANTIATE_TEST_SUITE_P(Runner, Kernels, ::testing::Values(runner::name()),
                         [](const auto& info) { return info.param; });

TEST_P(Kernels, UpdateWholeTilesAndTailsAtAnyAlignment) {
  for_each_update([&](const Update& settings) {
    Tensor aligned(settings, 2049 + random_.below(1023));
    aligned.fill(random_, Values::any);
    expect_same_update(aligned);

    Tensor misaligned(settings, 1025, random_.shifts());
    misaligned.settings.step = 1;
    misaligned.fill(random_, Values::any);
    expect_same_update(misaligned);
  });
}

TEST_P(Kernels, UpdateWithSmallerMoments) {
  for_each_small_update(random_, [](SmallTensor& tensor) {
    SmallTensor expected = tensor;
    cpu_adam::update(kCpu, expected.arguments());

    Mirrors mirrors;
    Update device = tensor.arguments();
    for (std::span<std::byte>* field :
         {&device.weight, &device.remainder, &device.moment1, &device.moment2}) {
      *field = mirrors.add(*field, 0);
    }
    device.gradient = mirrors.add(tensor.wide.gradient.bytes(), 0);
    runner::update(device, 0);
    mirrors.copy_back();
    EXPECT_EQ(tensor.difference(expected), "");
  });
}

TEST_P(Kernels, UpdateSizesAroundATile) {
  for (const std::size_t elements : {0, 1, 3, 255, 256, 257, 1023, 1024, 1025, 1028}) {
    Tensor tensor({cpu_adam::testing::kRules[0].hyper, 2, 1, DType::bf16, DType::bf16}, elements);
    tensor.fill(random_, Values::ordinary);
    expect_same_update(tensor);
  }
}

// A packed access to the odd one out faults on a GPU, and fails under UBSan on the host.
TEST_P(Kernels, UpdateWithOneFieldMisaligned) {
  for (const DType type : kTypes) {
    for (std::size_t field = 0; field < 5; ++field) {
      for (const std::size_t shift : {1, 2, 4}) {
        Shifts shifts;
        shifts.elements[field] = shift;
        Tensor tensor({cpu_adam::testing::kRules[0].hyper, 2, 1, type, type}, 1024, shifts);
        tensor.fill(random_, Values::ordinary);
        expect_same_update(tensor);
      }
    }
  }
}

TEST_P(Kernels, UpdateFlushesDecayingMomentsAtTheSameStep) {
  Tensor tensor({.hyper = {.beta2 = 0.9}, .weight_type = DType::bf16}, 1025);
  for (std::uint32_t i = 0; i < 1025; ++i) {
    tensor.moment1.set(i, 0x80800000 + i * 8000);
    tensor.moment2.set(i, 0x00800000 + i * 8000);
  }
  for (; tensor.settings.step <= 8; ++tensor.settings.step) expect_same_update(tensor);
  EXPECT_EQ(tensor.moment1.difference(Buffer(4, 1025)), "");
  EXPECT_EQ(tensor.moment2.difference(Buffer(4, 1025)), "");
}

TEST_P(Kernels, AccumulateWholeBlocksAndTails) {
  for_each_accumulation([&](const Accumulation& settings, bool has_incoming) {
    for (const Values values : {Values::ordinary, Values::any}) {
      Summary summary;
      for (const std::size_t elements : {0UL, 1UL, 2 * kBlockElements + random_.below(4096)}) {
        Gradients gradients(settings, elements, has_incoming);
        gradients.fill(random_, values);
        expect_same_accumulation(gradients, summary);
      }
    }
  });
}

TEST_P(Kernels, AccumulateWithOneFieldMisaligned) {
  for_each_accumulation([&](const Accumulation& settings, bool has_incoming) {
    for (const Shifts shifts : {Shifts{{1, 0}}, Shifts{{4, 0}}, Shifts{{0, 2}}, Shifts{{0, 4}}}) {
      Summary summary;
      Gradients gradients(settings, kBlockElements + 1, has_incoming, shifts);
      gradients.fill(random_, Values::ordinary);
      expect_same_accumulation(gradients, summary);
    }
  });
}

TEST_P(Kernels, AccumulateWithARemainderAsInFp32) {
  constexpr std::size_t kElements = kBlockElements + 77;
  for (const DType incoming : kTypes) {
    for (const std::size_t shift : {0, 1}) {
      Gradients wide({DType::fp32, incoming, {}, {}, true, 0.7F}, kElements, true);
      wide.fill(random_, Values::ordinary);
      Buffer total(2, kElements);
      Buffer rest(2, kElements, shift);
      cpu_adam::split_master(DType::bf16, wide.total.bytes(), total.bytes(), rest.bytes());

      Mirrors mirrors;
      Summary summary;
      const Accumulation device{DType::bf16,
                                incoming,
                                mirrors.add(total.bytes(), 2),
                                mirrors.add(wide.incoming.bytes(), element_bytes(incoming)),
                                true,
                                0.7F,
                                mirrors.add(rest.bytes(), 2)};
      const auto device_summary = mirrors.add(std::as_writable_bytes(std::span(&summary, 1)), 0);
      runner::accumulate(device, reinterpret_cast<Summary*>(device_summary.data()));
      mirrors.copy_back();

      static_cast<void>(cpu_adam::accumulate(kCpu, wide.arguments()));
      Buffer joined(4, kElements);
      cpu_adam::join_master(DType::bf16, total.bytes(), rest.bytes(), joined.bytes());
      EXPECT_EQ(joined.difference(wide.total), "");
      EXPECT_TRUE(summary == cpu_adam::summarize(kCpu, DType::bf16, total.bytes()));
    }
  }
}

TEST_P(Kernels, AccumulateFindsALoneExtremeInAnyThread) {
  Gradients gradients({DType::bf16, DType::bf16}, kBlockElements, true);
  // A huge finite value, minus infinity and a NaN with a payload.
  constexpr std::uint32_t kExtremes[] = {0x7f00, 0xff80, 0xffff};
  for (std::size_t thread = 0; thread < 256; ++thread) {
    const std::size_t i = random_.below(2) * 2048 + thread * 8 + random_.below(8);
    gradients.incoming.set(i, kExtremes[thread % 3]);
    Summary summary;
    expect_same_accumulation(gradients, summary);
    ASSERT_EQ(summary.finite(), thread % 3 == 0);
    gradients.incoming.set(i, 0);
  }
}

TEST_P(Kernels, AccumulateManyBlocksIntoOneSummary) {
  Gradients gradients({DType::bf16, DType::bf16, {}, {}, true}, 150 * kBlockElements, true);
  gradients.fill(random_, Values::ordinary);
  Summary summary;
  expect_same_accumulation(gradients, summary);
}

TEST_P(Kernels, RefuseSizesThatDisagree) {
  Buffer four(4, 4);
  EXPECT_THROW(runner::update({.weight = four.bytes()}), std::invalid_argument);
  EXPECT_THROW(runner::accumulate({.total = four.bytes()}, nullptr), std::invalid_argument);
}

TEST_P(Kernels, ReachTheEndOfAHugeTensor) {
  // The last packs and the tail lie past element 2^32.
  constexpr std::size_t kIdleElements = (std::size_t{1} << 32) - kBlockElements;
  constexpr std::size_t kElements = 2 * kBlockElements + 5;
  try {
    Summary summary;
    Gradients gradients({DType::bf16, DType::bf16, {}, {}, true}, kElements, true);
    gradients.fill(random_, Values::ordinary);
    expect_same_accumulation(gradients, summary, kIdleElements);

    Tensor tensor({{.rule = Rule::sgd, .lr = 0.1}, 1, 1, DType::bf16, DType::bf16}, kElements);
    tensor.fill(random_, Values::ordinary);
    expect_same_update(tensor, kIdleElements);
  } catch (const NoRoom&) {
    GTEST_SKIP() << "needs 24 GiB";
  }
}

}  // namespace
}  // namespace tierflow::kernels
