#include <nanobind/stl/map.h>

#include "bindings.h"
#include "tierflow/cpu_adam/cpu_adam.h"

namespace tierflow::python {
namespace {

using Shape = std::vector<std::uint64_t>;

bool ended(const Saving& saving, Runtime::Timeout timeout) {
  const nb::gil_scoped_release released;
  return saving.wait_for(timeout) == std::future_status::ready;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def(nb::init<std::string, Shape>())
      .def_ro("dtype", &TensorInfo::dtype)
      .def_ro("shape", &TensorInfo::shape);
  nb::class_<NamedRecord>(module, "NamedRecord")
      .def(nb::init<std::string, RecordId, Shape, bool, bool, bool>())
      .def_rw("packed_dtype", &NamedRecord::packed_dtype);
  nb::class_<NamedBuffer>(module, "NamedBuffer").def(nb::init<std::string, TensorInfo, Buffer>());

  nb::class_<Saving>(module, "Saving")
      .def("done", [](const Saving& saving) { return ended(saving, {}); })
      .def("wait", [](const Saving& saving) {
        while (!ended(saving, kSignalPoll)) {
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
        }
        saving.get();
      });

  const nb::call_guard<nb::gil_scoped_release> blocks;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>())
      .def("tensors", &Checkpoint::tensors, nb::rv_policy::copy)
      .def(
          "read",
          [](const Checkpoint& checkpoint, const std::string& key, Buffer values) {
            checkpoint.read(key, span_of(values));
          },
          blocks);

  module.def("is_checkpoint", &is_checkpoint, blocks);
  module.def("check_checkpoint_path", &check_checkpoint_path, blocks);
  module.def(
      "split_master",
      [](DType type, Buffer master, Buffer weight, Buffer remainder) {
        cpu_adam::split_master(type, span_of(master), span_of(weight), span_of(remainder));
      },
      blocks);
}

}  // namespace tierflow::python
