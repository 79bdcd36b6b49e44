#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>

#include "advise/findings.h"
#include "advise/forecast.h"
#include "bindings.h"
#include "device/backends.h"
#include "memory/system_memory.h"
#include "plan/device_budget.h"

namespace tierflow::python {
namespace {

nb::list diagnose_machine(const std::vector<std::filesystem::path>& folders,
                          const std::string& pytorch, bool pytorch_has_cuda) {
  advise::Survey survey;
  {
    const nb::gil_scoped_release released;
    survey = advise::survey_machine(folders);
  }
  survey.pytorch = pytorch;
  survey.pytorch_has_cuda = pytorch_has_cuda;
  nb::list findings;
  for (const advise::Finding& finding : advise::diagnose(survey)) {
    nb::dict dict;
    dict["topic"] = finding.topic;
    dict["severity"] = name(finding.severity);
    dict["text"] = printable(finding.text);
    dict["remedy"] = finding.remedy.empty() ? nb::none() : printable(finding.remedy);
    findings.append(dict);
  }
  return findings;
}

nb::dict step_dict(const advise::StepForecast& step) {
  nb::dict rates;
  for (const auto& [rate, figure] : step.rates) {
    nb::dict one;
    one["value"] = figure.value;
    one["origin"] = name(figure.origin);
    one["of"] = figure.is_of_host ? "host" : "rank";
    rates[nb::cast(name(rate))] = one;
  }
  nb::dict dict;
  dict["held_bytes"] = by_name(step.held_bytes);
  dict["total_bytes"] = by_name(step.total_bytes);
  dict["moved_bytes"] = by_name(step.moved_bytes);
  dict["moved_activation_bytes"] = by_name(step.moved_activation_bytes);
  dict["micro_batches_together"] = step.micro_batches_together;
  dict["seconds"] = step.time.seconds;
  dict["least_seconds"] = step.least_seconds;
  dict["most_seconds"] = step.most_seconds;
  dict["busy_seconds"] = by_name(step.time.busy_seconds);
  dict["bottleneck"] = name(step.time.bottleneck());
  dict["tokens_per_second"] = step.tokens_per_second;
  dict["disk_write_bytes_per_day"] = step.disk_write_bytes_per_day;
  dict["hidden"] = step.time.hides_offload();
  dict["hiding_batch_tokens"] = step.hiding_batch_tokens;
  dict["hiding_batches"] = step.hiding_batches;
  dict["rates"] = rates;
  return dict;
}

nb::dict forecast_dict(const advise::Model& model, const advise::Scenario& scenario,
                       const std::optional<std::filesystem::path>& profile,
                       const advise::GivenRates& rates) {
  advise::Forecast forecast;
  {
    const nb::gil_scoped_release released;
    forecast = advise::make_forecast(model, scenario, profile, rates);
  }
  nb::dict budgets;
  budgets["device"] = forecast.budgets.device_bytes;
  budgets["host"] = forecast.budgets.host_bytes;
  budgets["disk"] = scenario.disk_bytes;
  nb::list notes;
  for (const std::string& note : forecast.notes) notes.append(printable(note));
  nb::dict dict;
  dict["parameters"] = model.parameters();
  dict["budget_bytes"] = budgets;
  dict["step"] = forecast.step ? nb::object(step_dict(*forecast.step)) : nb::none();
  dict["refusal"] = forecast.step ? nb::none() : printable(forecast.refusal);
  dict["largest_without_disk"] = forecast.largest_without_disk;
  dict["largest_with_disk"] = forecast.largest_with_disk;
  dict["notes"] = notes;
  return dict;
}

}  // namespace

void bind_advise(nb::module_& module) {
  using namespace advise;
  nb::class_<WeightUse>(module, "WeightUse").def(nb::init<std::size_t, double, int>());
  nb::class_<Model>(module, "Model")
      .def(nb::init<std::vector<TensorSpec>, std::vector<WeightUse>, double,
                    std::set<std::size_t>>())
      .def_rw("moments", &Model::moments);
  nb::class_<Scenario>(module, "Scenario")
      .def(nb::init<Config, std::optional<std::uint64_t>, int, int, int, std::uint64_t,
                    std::uint64_t, std::uint64_t, bool, bool, std::uint64_t, std::uint64_t>(),
           nb::arg("config"), nb::arg("disk_bytes").none(), nb::arg("ranks"),
           nb::arg("ranks_per_host"), nb::arg("stage"), nb::arg("batch_tokens"),
           nb::arg("sequence_tokens"), nb::arg("batches"), nb::arg("recompute"),
           nb::arg("takes_turns") = false, nb::arg("saved_bytes") = 0, nb::arg("live_bytes") = 0);
  module.attr("MOST_PLANNED_PARAMETERS") = kMostParameters;
  module.def("forecast", &forecast_dict, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("available_ram_bytes", [] { return read_system_memory().available_bytes; });
  module.def("grown_device_bytes", &grown_device_bytes);
  module.def("diagnose", &diagnose_machine);
  module.def("probe_gpus", [] {
    const CudaProbe probe = probe_cuda();
    return nb::make_tuple(probe.gpus, probe.why_none, probe.driver_is_old);
  });
}

}  // namespace tierflow::python
