// The CPU kernels against the memory bandwidth that their buffers allow.

#include <CLI/CLI.hpp>
#include <span>

#include "measure/adam.h"
#include "measure/random_fill.h"
#include "measure/scale.h"
#include "tierflow/cpu_adam/workers.h"
#include "timing.h"

namespace tierflow::bench {
namespace {

using cpu_adam::Workers;

struct Options {
  std::size_t parameters = std::size_t{1} << 27;
  std::string dtype = "bf16";
  std::string instruction_set;
  std::size_t gap_pages = 1;
  int threads = 0;
  int rounds = 11;
  bool json = false;
};

std::function<double()> timed(std::function<void()> work) {
  return [work = std::move(work)] {
    const measure::Stopwatch watch;
    work();
    return watch.seconds();
  };
}

void run(const Options& options, cpu_adam::InstructionSet set) {
  const Workers workers(set, options.threads);
  const DType type = kTypes.at(options.dtype);
  const std::size_t size = element_bytes(type);
  const std::size_t held_bytes = measure::held_bytes_per_parameter(type);
  const measure::AdamArrays arrays(type, options.parameters, options.gap_pages);
  const auto gradient = arrays.gradient();
  const Mapping incoming_memory(gradient.size());
  const auto incoming = incoming_memory.bytes().first(gradient.size());
  measure::fill_random(type, incoming, 3);

  cpu_adam::Update step = arrays.update();
  const auto accumulate = [&](bool add) {
    std::ignore = workers.accumulate({type, type, gradient, incoming, add});
  };
  const auto update = [&] {
    ++step.step;
    workers.update({&step, 1});
  };
  cpu_adam::Update lion_step = step;
  lion_step.hyper = {.rule = Rule::lion, .lr = step.hyper.lr, .beta2 = 0.99};
  lion_step.moment2 = {};
  const auto lion = [&] { workers.update({&lion_step, 1}); };
  const auto whole_step = [&] {
    accumulate(false);
    update();
  };
  const auto scale = [&] {
    for (const auto buffer : {step.weight, step.remainder, step.moment1, step.moment2, gradient}) {
      measure::scale_in_place(workers, buffer);
    }
  };
  const std::size_t update_bytes = measure::update_bytes_per_parameter(type);
  const std::size_t lion_bytes = update_bytes - 2 * sizeof(float);
  const std::vector<Case> cases = {{"assign", 2 * size, timed([&] { accumulate(false); })},
                                   {"add", 3 * size, timed([&] { accumulate(true); })},
                                   {"scale", 2 * held_bytes, timed(scale)},
                                   {"update", update_bytes, timed(update)},
                                   {"lion", lion_bytes, timed(lion)},
                                   {"step", 2 * size + update_bytes, timed(whole_step)}};
  const nlohmann::ordered_json results = time_cases(cases, options.parameters, options.rounds);
  report({{"parameters", options.parameters},
          {"dtype", options.dtype},
          {"gap_pages", options.gap_pages},
          {"instruction_set", cpu_adam::name(set)},
          {"threads", workers.threads()}},
         results, "scale", 0.9, options.json);
  if (options.json) return;
  const auto rate = [&](const char* key) {
    return results.at(key).at("bytes_per_second").get<double>();
  };
  std::printf("lion moves %.0f%% of the bytes a second of update (target 90%%)\n",
              100 * rate("lion") / rate("update"));
}

int parse_and_run(int argc, char** argv) {
  std::map<std::string, cpu_adam::InstructionSet> sets;
  for (const auto set : cpu_adam::supported_instruction_sets()) sets.emplace(name(set), set);
  Options options;
  options.instruction_set = name(cpu_adam::supported_instruction_sets().front());

  CLI::App app(
      "Times AdamW (update) against an in-place scale of the same buffers. Also times Lion, taking "
      "a first gradient (assign) and a later one (add), norm included, and assign + update "
      "(step).");
  app.option_defaults()->always_capture_default();
  app.add_option("--parameters", options.parameters)
      ->check(CLI::Range(std::size_t{1}, std::size_t{1} << 40));
  app.add_option("--dtype", options.dtype, "Of weights and gradients")
      ->check(CLI::IsMember(kTypes));
  app.add_option("--instruction-set", options.instruction_set)->check(CLI::IsMember(sets));
  app.add_option("--gap-pages", options.gap_pages,
                 "Between the buffers. With 0, the default size puts them multiples of 256 MiB "
                 "apart, where they evict each other from the L1 cache of AMD processors")
      ->check(CLI::Range(0, 1 << 20));
  app.add_option("--threads", options.threads, "0: one for each core");
  app.add_option("--rounds", options.rounds)->check(CLI::Range(1, 10000));
  app.add_flag("--json", options.json, "Print JSON instead of a table");
  CLI11_PARSE(app, argc, argv);
  run(options, sets.at(options.instruction_set));
  return 0;
}

}  // namespace
}  // namespace tierflow::bench

int main(int argc, char** argv) {
  try {
    return tierflow::bench::parse_and_run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "adam_bench: %s\n", error.what());
    return 1;
  }
}
