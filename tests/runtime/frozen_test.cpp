// Packed records, and weights that stay in a model's file.

#include <fstream>

#include "nvme/temp_folder.h"
#include "runtime/workload.h"

namespace tierflow::testing {
namespace {

class InFile : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr std::size_t kHeaderBytes = 1000;

  /// Weights of odd sizes from the smallest up, the last of which ends with the file.
  InFile() {
    std::size_t offset_bytes = kHeaderBytes;
    for (std::size_t i = 0; i < 24; ++i) {
      const std::size_t size_bytes = i < 2 ? 2 : 30'002 + 1024 * i;
      const bool packed = i % 2 == 0;
      specs_.push_back({.name = "w" + std::to_string(i),
                        .elements = packed ? size_bytes : size_bytes / 2,
                        .dtype = DType::bf16,
                        .packed = packed,
                        .file = path_,
                        .file_offset_bytes = offset_bytes});
      values_.push_back(make_values(DType::bf16, size_bytes / 2, i));
      offset_bytes += size_bytes;
    }
    write_file();
  }

  void write_file() {
    std::ofstream file(path_, std::ios::binary);
    file << std::string(kHeaderBytes, 'h');
    for (const Bytes& values : values_) {
      file.write(reinterpret_cast<const char*>(values.data()), std::ssize(values));
    }
  }

  Config config(std::uint64_t host_bytes = 512 * kKiB) {
    Config config = GetParam() == "sim" ? sim_config(256 * kKiB) : cpu_config();
    config.nvme = {folder_.path()};
    config.host_memory_bytes = host_bytes;
    return config;
  }

  void expect_values(Runtime& runtime) {
    for (RecordId id = 0; id < values_.size(); ++id) {
      const Bytes& values = values_[id];
      EXPECT_TRUE(read_all(runtime, id, Field::weight, values.size()) == values) << id;
      const Lease lease = runtime.acquire({&id, 1});
      if (GetParam() == "cpu") {
        EXPECT_TRUE(std::ranges::equal(lease[0], values)) << id;
      }
    }
  }

  TempFolder folder_;
  std::filesystem::path path_ = folder_.path() / "model";
  std::vector<TensorSpec> specs_;
  std::vector<Bytes> values_;
};

TEST_P(InFile, EachEngineReadsAnyRangeAndNothingIsWritten) {
  for (const char* engine : {"auto", "threads"}) {
    Config settings = config();
    settings.io_engine = engine;
    Runtime runtime(settings);
    runtime.add(specs_);
    const RecordId adapter = runtime.add(std::array{TensorSpec{"adapter", 1000}})[0];
    runtime.reserve(std::array{Reservation{adapter}});
    expect_values(runtime);
    const Slice end{22, values_[22].size() - 5, 5};
    const Slice last{23, values_[23].size() / 2 - 1, 1};
    const Lease lease = runtime.acquire_slices(std::array{end, last});
    if (GetParam() == "cpu") {
      EXPECT_TRUE(std::ranges::equal(lease[0], std::span(values_[22]).last(5)));
      EXPECT_TRUE(std::ranges::equal(lease[1], std::span(values_[23]).last(2)));
    }
    const Stats stats = runtime.stats();
    EXPECT_GT(stats.in_files_bytes, 400 * kKiB);
    EXPECT_EQ(stats.in_files_bytes, total(stats.held_bytes[Tier::disk]));
    EXPECT_EQ(stats.peak_bytes[Tier::disk], 0);
    EXPECT_EQ(stats.staging_bytes[Tier::disk], 0);
  }
}

TEST_P(InFile, AWeightThatIsWrittenOrTrainedMovesToTheSwapFile) {
  Runtime runtime(config());
  runtime.add(specs_);
  const std::uint64_t before_bytes = runtime.stats().in_files_bytes;
  for (const RecordId id : {2U, 22U}) {
    values_[id][5000] = std::byte{7};
    runtime.write(id, Field::weight, 5000, std::span(values_[id]).subspan(5000, 1));
  }
  EXPECT_EQ(runtime.stats().in_files_bytes, before_bytes - values_[22].size());
  runtime.reserve(std::array{Reservation{23}, Reservation{21}, Reservation{19}});
  expect_values(runtime);
  EXPECT_GT(runtime.stats().peak_bytes[Tier::disk], 0);
}

TEST_P(InFile, WithoutASwapFolderTheWeightsAreCopied) {
  Config settings = config(8 * kMiB);
  settings.nvme = {};
  Runtime runtime(settings);
  runtime.add(specs_);
  std::filesystem::resize_file(path_, 0);
  expect_values(runtime);
}

TEST_P(InFile, AFileThatChangesIsAnErrorAndOneThatIsRemovedIsNot) {
  Runtime removed(config());
  removed.add(specs_);
  std::filesystem::remove(path_);
  expect_values(removed);

  write_file();
  Runtime changed(config());
  changed.add(specs_);
  std::ofstream(path_, std::ios::app) << 'x';
  expect_error<IoError>([&] { std::ignore = changed.acquire(std::array{RecordId{23}}); },
                        {"model has changed"});
}

TEST_P(InFile, BadInputChangesNothing) {
  Runtime runtime(config());
  ++specs_.back().elements;
  expect_error<CheckpointError>([&] { runtime.add(specs_); }, {"model ends before w23"});
  specs_.back().file = folder_.path();
  expect_error<CheckpointError>([&] { runtime.add(specs_); }, {"not a file"});
  specs_.pop_back();
  values_.pop_back();
  runtime.add(specs_);

  const auto refuses = [](const auto& call) { expect_error<UsageError>(call, {"w2", "trained"}); };
  std::vector<float> masters(values_[2].size());
  refuses([&] { runtime.reserve(std::array{Reservation{2}}); });
  refuses([&] { runtime.accumulate(2, DType::fp32, std::as_bytes(std::span(masters))); });
  refuses([&] { runtime.step(std::array{Group{{}, {2}}}); });
  refuses([&] { runtime.read_master(2, masters); });
  refuses([&] { runtime.write_master(2, masters); });
  refuses([&] { std::ignore = runtime.remainder_checksum(2); });
  expect_values(runtime);
}

INSTANTIATE_TEST_SUITE_P(All, InFile, ::testing::Values("cpu", "sim"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tierflow::testing
