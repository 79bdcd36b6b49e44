#include "measure/bench.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "device/backends.h"
#include "measure/adam.h"
#include "measure/disk_probe.h"
#include "measure/io_choice.h"
#include "measure/link.h"
#include "measure/output.h"
#include "measure/ram.h"
#include "measure/scale.h"
#include "memory/cgroups.h"
#include "memory/system_memory.h"
#include "profile/text_file.h"
#include "tierflow/error.h"

namespace tierflow::measure {
namespace {

using cpu_adam::Workers;

constexpr DType kAdamType = DType::bf16;
constexpr auto kAdamBytes = static_cast<double>(update_bytes_per_parameter(kAdamType));
constexpr int kFinalRounds = 3;

// In multiples of `Options::seconds`.
constexpr int kFillLength = 16;
constexpr int kTogetherLength = 4;

/// 1, 2, 4 and so on, and then all.
std::vector<int> thread_counts(int cores) {
  std::vector<int> counts;
  for (int count = 1; count < cores; count *= 2) counts.push_back(count);
  counts.push_back(cores);
  return counts;
}

/// Far more than the caches hold, which grow with the cores.
std::uint64_t working_bytes(const Options& options, int cores, std::uint64_t buffer_bytes) {
  const std::uint64_t available_bytes = read_system_memory().available_bytes;
  const std::uint64_t bytes = options.memory_bytes.value_or(
      std::min(std::clamp(32 * kMiB * cores, kGiB, 4 * kGiB), available_bytes / 4));
  // The copies take up to half as much again.
  if (const std::uint64_t needed_bytes = bytes + bytes / 2 + buffer_bytes;
      needed_bytes > available_bytes) {
    throw CapacityError(concat("host tier: ", format_size(needed_bytes), " needed, ",
                               format_size(available_bytes),
                               " available; lower --memory, --block or --depth"));
  }
  return round_up(bytes, kPageBytes);
}

}  // namespace

/// All steps are listed before the first runs, so that their number and their writes are known.
class Bench::Steps {
 public:
  struct Step {
    std::string part;
    std::function<void()> run;
  };

  Steps(Options options, Matmul matmul) : options_(std::move(options)), matmul_(std::move(matmul)) {
    check(options_);
    found.machine = read_machine();
    found.device = resolve_device(options_.device);
    const bool together = options_.wants("together");
    if (!options_.nvme.empty() && (together || options_.wants("disk"))) {
      candidates_ = io_candidates(options_, found.notes);
    }
    std::size_t buffer_bytes = 0;
    for (const IoSettings& io : candidates_) {
      buffer_bytes = std::max(buffer_bytes, io.block_bytes * io.depth);
    }
    memory_bytes_ = working_bytes(options_, all_.threads(), buffer_bytes);
    if (found.device != "cpu" && (together || options_.wants("link"))) {
      device_ = make_device({.device = found.device}, all_.instruction_set());
    }

    if (options_.wants("ram")) add_ram();
    if (options_.wants("adam")) add_adam();
    if (!candidates_.empty()) add_fill(buffer_bytes);
    if (options_.wants("disk")) add_disk();
    if (options_.wants("link")) add_link();
    if (together) add_together();
    if (options_.wants("matmul")) add_matmul();
  }

  std::vector<Step> list;
  Findings found;
  std::uint64_t most_written_bytes = 0;

  [[nodiscard]] std::uint64_t size_bytes() const { return options_.size_bytes; }
  [[nodiscard]] std::uint64_t written_bytes() const { return disk_ ? disk_->written_bytes() : 0; }

 private:
  void add(const char* part, std::function<void()> run) { list.push_back({part, std::move(run)}); }

  [[nodiscard]] double rate_of(const Load& load) const { return load(Deadline(options_.seconds)); }

  void add_ram() {
    add("ram", [this] {
      ram_.emplace(memory_bytes_);
      scale_in_place(all_, ram_->bytes());
    });
    for (const int threads : thread_counts(all_.threads())) {
      add("ram", [this, threads] {
        const Workers workers(all_.instruction_set(), threads);
        found.ram.push_back({threads, rate_of(scale_load(workers, ram_->bytes())),
                             rate_of(copy_load(workers, ram_->bytes()))});
        if (threads == all_.threads()) ram_.reset();
      });
    }
    // Every pair would take too long where there are many nodes.
    const std::vector<NumaNode> nodes = usable_nodes();
    for (const NumaNode& home : nodes) {
      add_nodes(home, home);
      if (home.id != nodes.front().id) add_nodes(nodes.front(), home);
    }
  }

  void add_nodes(const NumaNode& user, const NumaNode& home) {
    add("ram", [this, user, home] {
      found.numa.push_back({user.id, home.id, static_cast<int>(user.cores.size()),
                            scale_across(user, home, memory_bytes_, options_.seconds)});
    });
  }

  const AdamArrays& arrays() {
    if (!arrays_) arrays_.emplace(kAdamType, memory_bytes_ / held_bytes_per_parameter(kAdamType));
    return *arrays_;
  }

  void add_adam() {
    for (const cpu_adam::InstructionSet set : cpu_adam::supported_instruction_sets()) {
      for (const int threads : thread_counts(all_.threads())) {
        add("adam", [this, set, threads] {
          const Workers workers(set, threads);
          const double rate = rate_of(arrays().load(workers));
          found.adam.push_back({std::string(name(set)), threads, rate, rate * kAdamBytes});
        });
      }
    }
  }

  void add_fill(std::size_t buffer_bytes) {
    disk_.emplace(options_.nvme, options_.size_bytes, buffer_bytes);
    for (const auto& folder : options_.nvme) found.folders.push_back(canonical(folder));
    for (const std::string& note : disk_->notes()) found.notes.push_back(note);
    most_written_bytes += options_.size_bytes;
    add("disk", [this] { disk_->fill(Deadline(kFillLength * options_.seconds)); });
  }

  DiskRate pass(const IoSettings& io, Pattern pattern) {
    return disk_->pass(io, pattern, options_.size_bytes, Deadline(options_.seconds));
  }

  DiskRow disk_row(const IoSettings& io) {
    DiskRow row{io};
    for (const Pattern pattern : kPatterns) row.rates[pattern] = pass(io, pattern);
    return row;
  }

  void add_disk() {
    if (!disk_) {
      found.absent["disk"] = "no folder was given; pass --nvme FOLDER";
      return;
    }
    const std::uint64_t mixed_bytes = options_.size_bytes / 2;
    const std::uint64_t row_bytes = options_.size_bytes + mixed_bytes;
    for (const IoSettings& io : candidates_) {
      most_written_bytes += row_bytes;
      add("disk", [this, io] { found.best_disk = found.disk.emplace_back(disk_row(io)); });
    }
    if (candidates_.size() == 1) return;
    most_written_bytes += kFinalRounds * (kMostFinalists * mixed_bytes + row_bytes);
    add("disk", [this] { found.best_disk->io = hold_final(); });
    add("disk", [this] { found.best_disk = median_row(found.best_disk->io); });
  }

  /// Each round visits every finalist, so that drift in the disk's speed favours none.
  IoSettings hold_final() {
    const std::vector<IoSettings> settings = finalists(found.disk);
    std::vector<std::vector<double>> rates(settings.size());
    for (int round = 0; round < kFinalRounds; ++round) {
      for (std::size_t i = 0; i < settings.size(); ++i) {
        rates[i].push_back(pass(settings[i], Pattern::mixed).bytes_per_second);
      }
    }
    std::vector<double> medians(rates.size());
    std::ranges::transform(rates, medians.begin(), median);
    return settings[winner(medians)];
  }

  DiskRow median_row(const IoSettings& io) {
    std::vector<DiskRow> rounds(kFinalRounds);
    for (DiskRow& round : rounds) round = disk_row(io);
    DiskRow middle{io};
    for (const Pattern pattern : kPatterns) {
      std::ranges::sort(rounds, {},
                        [&](const DiskRow& row) { return row.rates[pattern].bytes_per_second; });
      middle.rates[pattern] = rounds[kFinalRounds / 2].rates[pattern];
    }
    return middle;
  }

  [[nodiscard]] std::size_t link_bytes() const { return std::min(memory_bytes_ / 4, 256 * kMiB); }

  void add_link() {
    if (!device_) {
      found.absent["link"] =
          options_.device == "cpu" ? "the cpu device makes no copies" : probe_cuda().why_none;
      return;
    }
    for (const bool pin : {true, false}) {
      // It takes a copy of memory that is not pinned for a fault of the schedule.
      if (!pin && found.simulated()) continue;
      add("link", [this, pin] { measure_link(pin); });
    }
  }

  void measure_link(bool pin) {
    const Link link(*device_, link_bytes(), pin);
    if (link.pinned() != pin) {
      found.notes.emplace_back("the system refused to pin host memory");
      return;
    }
    const Load up = link.load(Route::upload);
    const Load down = link.load(Route::download);
    const std::vector<double> both = run_together({up, down}, options_.seconds);
    found.link.push_back({pin, rate_of(up), rate_of(down), both[0], both[1]});
  }

  void add_together() {
    if (!disk_ && !device_) {
      found.absent["together"] = "there is neither a disk nor a GPU to run beside Adam";
      return;
    }
    // Half of a mixed pass is writes, and it runs twice.
    if (disk_) most_written_bytes += kTogetherLength * options_.size_bytes;
    add("together", [this] { measure_together(); });
  }

  /// The winner, or else the candidate that is most like training's default.
  [[nodiscard]] IoSettings io_beside_others() const {
    if (found.best_disk) return found.best_disk->io;
    const IoSettings usual{.engine = candidates_.front().engine};
    return std::ranges::count(candidates_, usual) > 0 ? usual : candidates_.front();
  }

  void measure_together() {
    std::optional<Link> link;
    std::vector<Load> loads;
    const double seconds = kTogetherLength * options_.seconds;
    const auto alone = [&](const char* name, const Load& load) {
      found.together.push_back({name, loads.emplace_back(load)(Deadline(seconds))});
    };
    alone("adam", [load = arrays().load(all_)](const Deadline& deadline) {
      return load(deadline) * kAdamBytes;
    });
    if (disk_) {
      alone("disk", [this, io = io_beside_others()](const Deadline& deadline) {
        return disk_->pass(io, Pattern::mixed, kTogetherLength * options_.size_bytes, deadline)
            .bytes_per_second;
      });
    }
    if (device_) {
      link.emplace(*device_, link_bytes(), true);
      alone("upload", link->load(Route::upload));
      alone("download", link->load(Route::download));
    }
    const std::vector<double> rates = run_together(loads, seconds);
    for (std::size_t i = 0; i < rates.size(); ++i) {
      found.together[i].together_bytes_per_second = rates[i];
    }
  }

  void add_matmul() {
    if (!matmul_) {
      found.absent["matmul"] = "it needs PyTorch; run `tierflow bench`";
      return;
    }
    const std::string device = found.simulated() ? "cpu" : found.device;
    for (const char* dtype : {"bf16", "fp32"}) {
      add("matmul", [this, device, dtype] {
        if (const std::optional<double> rate = matmul_(device, dtype, options_.seconds)) {
          found.matmul.push_back({device, dtype, *rate});
        } else {
          found.absent["matmul"] = concat("this PyTorch cannot use ", device);
        }
      });
    }
  }

  Options options_;
  Matmul matmul_;
  Workers all_{cpu_adam::supported_instruction_sets().front(), usable_cores()};
  std::uint64_t memory_bytes_ = 0;
  std::vector<IoSettings> candidates_;
  std::unique_ptr<Device> device_;
  std::optional<DiskProbe> disk_;
  std::optional<Mapping> ram_;
  std::optional<AdamArrays> arrays_;
};

Bench::Bench(const Options& options, Matmul matmul)
    : steps_(std::make_unique<Steps>(options, std::move(matmul))) {}

Bench::~Bench() = default;

std::size_t Bench::steps() const { return steps_->list.size(); }

std::uint64_t Bench::most_written_bytes() const { return steps_->most_written_bytes; }

std::string Bench::announcement() const {
  if (most_written_bytes() == 0) return "no disk is measured, so no test data is written";
  return concat("writing at most ", format_size(most_written_bytes()), ", to ",
                format_size(steps_->size_bytes()), " of temporary space in ",
                list_folders(steps_->found.folders));
}

Findings Bench::run(const Progress& progress) {
  const Stopwatch watch;
  for (std::size_t done = 0; done < steps(); ++done) {
    progress(done, steps_->list[done].part);
    steps_->list[done].run();
  }
  steps_->found.written_bytes = steps_->written_bytes();
  steps_->found.seconds = watch.seconds();
  return steps_->found;
}

void write_files(const Findings& findings, const Options& options) {
  if (options.profile) write_profile(to_profile(findings), *options.profile);
  if (options.report) write_text(*options.report, to_page(findings));
}

}  // namespace tierflow::measure
