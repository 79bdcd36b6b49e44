#include "bindings.h"
#include "plan/plan.h"
#include "store/weight_file.h"

namespace tierflow::python {
namespace {

void bind_config(nb::module_& module) {
  nb::class_<SimConfig>(module, "SimConfig")
      .def_rw("seed", &SimConfig::seed)
      .def_rw("max_delay_seconds", &SimConfig::max_delay_seconds)
      .def_rw("link_bytes_per_second", &SimConfig::link_bytes_per_second)
      .def_rw("memory_bytes", &SimConfig::memory_bytes);
  nb::class_<Config>(module, "Config")
      .def(nb::init<>())
      .def_rw("device", &Config::device)
      .def_rw("device_memory_bytes", &Config::device_memory_bytes, nb::arg().none())
      .def_rw("host_memory_bytes", &Config::host_memory_bytes, nb::arg().none())
      .def_rw("activation_memory_bytes", &Config::activation_memory_bytes)
      .def_rw("nvme", &Config::nvme)
      .def_rw("threads", &Config::threads, nb::arg().none())
      .def_rw("io_engine", &Config::io_engine)
      .def_rw("instruction_set", &Config::instruction_set)
      .def_rw("chunk_elements", &Config::chunk_elements, nb::arg().none())
      .def_rw("trace", &Config::trace)
      .def_rw("profile", &Config::profile)
      .def_rw("sim", &Config::sim);
  module.def("check", &check, nb::call_guard<nb::gil_scoped_release>());
  module.def("parse_size", &parse_size);
  module.def("format_size", &format_size);
  module.def("is_local_file", &is_local_file);
}

}  // namespace

void bind_values(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("bf16", DType::bf16)
      .value("fp16", DType::fp16)
      .value("fp32", DType::fp32);
  nb::enum_<MomentType>(module, "MomentType")
      .value("fp32", MomentType::fp32)
      .value("bf16", MomentType::bf16)
      .value("int8", MomentType::int8);
  nb::enum_<Field> fields(module, "Field");
  for (const Field field : kFields) fields.value(name(field).data(), field);
  nb::enum_<Rule> rules(module, "Rule");
  for (const Rule rule : kRules) rules.value(rule_info({rule}).name.data(), rule);

  nb::class_<Hyperparameters>(module, "Hyperparameters")
      .def(nb::init<>())
      .def_rw("rule", &Hyperparameters::rule)
      .def_rw("lr", &Hyperparameters::lr)
      .def_rw("weight_decay", &Hyperparameters::weight_decay)
      .def_rw("beta1", &Hyperparameters::beta1)
      .def_rw("beta2", &Hyperparameters::beta2)
      .def_rw("eps", &Hyperparameters::eps)
      .def_rw("momentum", &Hyperparameters::momentum)
      .def_rw("dampening", &Hyperparameters::dampening)
      .def_rw("nesterov", &Hyperparameters::nesterov)
      .def_rw("maximize", &Hyperparameters::maximize)
      .def_prop_ro("moments", &moment_count)
      .def_prop_ro("counts_steps",
                   [](const Hyperparameters& hyper) { return rule_info(hyper).counts_steps; })
      .def_prop_ro("moment_names", [](const Hyperparameters& hyper) {
        const RuleInfo info = rule_info(hyper);
        return std::vector(info.moments.begin(), info.moments.begin() + moment_count(hyper));
      });
  nb::class_<TensorSpec>(module, "TensorSpec")
      .def(nb::init<std::string, std::size_t, DType, DType, bool, MomentType>())
      .def_rw("file", &TensorSpec::file)
      .def_rw("file_offset_bytes", &TensorSpec::file_offset_bytes)
      .def_static("of_bytes",
                  [](std::string name, std::size_t size_bytes) {
                    return TensorSpec{
                        .name = std::move(name), .elements = size_bytes, .packed = true};
                  })
      .def_static("of_state", [](std::string name, std::size_t elements) {
        return TensorSpec{.name = std::move(name), .elements = elements, .state_only = true};
      });
  nb::class_<Reservation>(module, "Reservation").def(nb::init<RecordId, int>());
  nb::class_<Group>(module, "Group").def(nb::init<Hyperparameters, std::vector<RecordId>>());
  nb::class_<GradientInfo>(module, "GradientInfo")
      .def_ro("norm", &GradientInfo::norm)
      .def_ro("max_magnitude", &GradientInfo::max_magnitude)
      .def_ro("finite", &GradientInfo::finite);
  nb::enum_<DeviceUse::Moment>(module, "Moment")
      .value("training", DeviceUse::Moment::training)
      .value("inference", DeviceUse::Moment::inference)
      .value("within", DeviceUse::Moment::within)
      .value("step", DeviceUse::Moment::step);
  nb::class_<DeviceUse>(module, "DeviceUse")
      .def(nb::init<DeviceUse::Moment, std::uint64_t, std::uint64_t, std::uint64_t,
                    std::uint64_t>());
  nb::class_<Review>(module, "Review")
      .def_ro("rebalance", &Review::rebalance)
      .def_ro("often", &Review::often);
  module.attr("MOST_TOGETHER") = kMostTogether;
  module.attr("PLAIN_TERMS") = kPlainTerms;
  module.attr("GRADIENT_ONLY") = Reservation::kGradientOnly;
  bind_config(module);
}

nb::dict to_dict(const Stats& stats) {
  nb::dict dict;
  dict["device"] = stats.device;
  dict["instruction_set"] = stats.instruction_set;
  dict["io_engine"] = stats.io_engine;
  dict["threads"] = stats.threads;
  dict["held_bytes"] = by_name(stats.held_bytes);
  dict["staging_bytes"] = by_name(stats.staging_bytes);
  dict["peak_bytes"] = by_name(stats.peak_bytes);
  dict["budget_bytes"] = by_name(stats.budget_bytes);
  dict["in_files_bytes"] = stats.in_files_bytes;
  dict["moved_bytes"] = by_name(stats.moved_bytes);
  dict["moved_activation_bytes"] = by_name(stats.moved_activation_bytes);
  dict["micro_batches_together"] = stats.micro_batches_together;
  dict["steps"] = stats.steps;
  dict["stall_seconds"] = stats.stall_seconds;
  dict["awaited_seconds"] = by_name(stats.awaited_seconds);
  dict["update_seconds"] = stats.update_seconds;
  dict["notes"] = stats.notes;
  return dict;
}

}  // namespace tierflow::python
