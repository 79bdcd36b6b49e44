#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <bit>
#include <functional>
#include <memory>
#include <set>

#include "bindings.h"
#include "memory/mapping.h"

namespace tierflow::python {
namespace {

using Ids = std::vector<RecordId>;
using Terms = std::vector<std::tuple<RecordId, DType, Buffer>>;
using Ranges = std::vector<std::tuple<RecordId, std::size_t, std::size_t>>;

/// A runtime that Python can close. Its members are used under the GIL, which calls then release.
class Closable {
 public:
  explicit Closable(const Config& config) : runtime_(std::make_shared<Runtime>(config)) {
    all().insert(this);
  }
  Closable(const Config& config, nb::object transport, int stage) {
    const std::shared_ptr<Ranks> ranks = make_ranks(std::move(transport));
    {
      const nb::gil_scoped_release released;
      runtime_ = ShardedRuntime::start(config, ranks, stage);
    }
    all().insert(this);
  }
  Closable(const Closable&) = delete;
  Closable& operator=(const Closable&) = delete;
  ~Closable() { all().erase(this); }

  /// Joins the threads of leaked runtimes before the libraries under them shut down.
  static void close_all() {
    for (Closable* closable : all()) closable->runtime_.reset();
  }

  [[nodiscard]] bool closed() const { return runtime_ == nullptr; }

  void close() {
    std::shared_ptr<Runtime> runtime = std::move(runtime_);
    const nb::gil_scoped_release released;
    runtime.reset();
  }

  template <typename Body>
  auto call(const Body& body) const {
    const std::shared_ptr<Runtime> runtime = runtime_;
    if (!runtime) {
      throw UsageError("this tensor was released by tierflow.close or tierflow.unwrap");
    }
    const nb::gil_scoped_release released;
    return body(*runtime);
  }

  /// Waits for the records' updates first, in a way that Ctrl-C can interrupt.
  template <typename Body>
  auto call_after(std::span<const RecordId> records, const Body& body) const {
    poll([&](Runtime& runtime) { return runtime.wait(records, kSignalPoll); });
    return call(body);
  }

  template <typename Body>
  void poll(const Body& done) const {
    while (!call(done)) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
  }

 private:
  static std::set<Closable*>& all() {
    static std::set<Closable*> open;
    return open;
  }

  std::shared_ptr<Runtime> runtime_;
};

/// Binds a method that does not wait for an update.
template <typename Result, typename... Arguments>
auto at_once(Result (Runtime::*method)(Arguments...)) {
  return [method](const Closable& self, Arguments... arguments) {
    return self.call([&](Runtime& runtime) { return (runtime.*method)(arguments...); });
  };
}

/// Binds `body(runtime, record, arguments...)`, which waits for the record's update.
template <typename... Arguments, typename Body>
auto after_update(Body body) {
  return [body](const Closable& self, RecordId record, Arguments... arguments) {
    return self.call_after({&record, 1}, [&](Runtime& runtime) {
      return std::invoke(body, runtime, record, arguments...);
    });
  };
}

auto with_groups(void (Runtime::*method)(std::span<const Group>, Stream)) {
  return [method](const Closable& self, const std::vector<Group>& groups, std::uintptr_t stream) {
    Ids records;
    for (const Group& group : groups) {
      records.insert(records.end(), group.records.begin(), group.records.end());
    }
    self.call_after(records, [&](Runtime& runtime) { (runtime.*method)(groups, Stream{stream}); });
  };
}

void bind_life(nb::class_<Closable>& type) {
  type.def(nb::init<const Config&>())
      .def("close", &Closable::close)
      .def_prop_ro("closed", &Closable::closed)
      .def("add",
           [](const Closable& self, const std::vector<TensorSpec>& tensors) {
             return self.call([&](Runtime& runtime) { return runtime.add(tensors); });
           })
      .def("remove",
           [](const Closable& self, const Ids& records) {
             self.call([&](Runtime& runtime) { runtime.remove(records); });
           })
      .def(
          "expect",
          [](const Closable& self, const std::vector<TensorSpec>& tensors,
             std::optional<int> moments) {
            self.call([&](Runtime& runtime) { runtime.expect(tensors, moments); });
          },
          nb::arg(), nb::arg().none())
      .def("reserve",
           [](const Closable& self, const std::vector<Reservation>& reservations) {
             self.call([&](Runtime& runtime) { runtime.reserve(reservations); });
           })
      .def("set_moment_type",
           [](const Closable& self, const Ids& records, MomentType type) {
             self.call([&](Runtime& runtime) { runtime.set_moment_type(records, type); });
           })
      .def("synchronize",
           [](const Closable& self) {
             self.poll([](Runtime& runtime) { return runtime.synchronize(kSignalPoll); });
           })
      .def("review", at_once(&Runtime::review))
      .def("rebalance", at_once(&Runtime::rebalance))
      .def("stats", [](const Closable& self) { return to_dict(at_once(&Runtime::stats)(self)); });
}

void bind_training(nb::class_<Closable>& type) {
  type.def("acquire",
           [](const Closable& self, const Ranges& ranges, std::uintptr_t stream) {
             Ids records;
             std::vector<Slice> slices;
             for (const auto& [record, first, elements] : ranges) {
               records.push_back(record);
               slices.push_back({record, first, elements});
             }
             return self.call_after(records, [&](Runtime& runtime) {
               return runtime.acquire_slices(slices, Stream{stream});
             });
           })
      .def("tile_bytes", at_once(&Runtime::tile_bytes))
      .def("fits_as_block",
           [](const Closable& self, const Ids& records) {
             return self.call([&](Runtime& runtime) { return runtime.fits_as_block(records); });
           })
      .def("accumulate", after_update<DType, Buffer, std::uintptr_t>(
                             [](Runtime& runtime, RecordId record, DType dtype, Buffer values,
                                std::uintptr_t stream) {
                               runtime.accumulate(record, dtype, span_of(values), Stream{stream});
                             }))
      .def("start_gradients",
           [](const Closable& self, const Terms& terms, std::uintptr_t stream) {
             Ids records;
             for (const auto& term : terms) records.push_back(std::get<0>(term));
             self.call_after(records, [&](Runtime& runtime) {
               for (const auto& [record, dtype, values] : terms) {
                 runtime.clear(record, Field::gradient);
                 runtime.accumulate(record, dtype, span_of(values), Stream{stream});
               }
             });
           })
      .def("gradient_infos",
           [](const Closable& self, const Ids& records) {
             return self.call_after(records, [&](Runtime& runtime) {
               std::vector<GradientInfo> infos;
               infos.reserve(records.size());
               for (const RecordId record : records) infos.push_back(runtime.gradient_info(record));
               return infos;
             });
           })
      .def("scale_gradients",
           [](const Closable& self, const Ids& records, double factor) {
             self.call_after(records, [&](Runtime& runtime) {
               for (const RecordId record : records) runtime.scale_gradient(record, factor);
             });
           })
      .def("update", with_groups(&Runtime::update))
      .def("step", with_groups(&Runtime::step))
      .def("end_step",
           [](const Closable& self, std::uintptr_t stream) {
             self.call([&](Runtime& runtime) { runtime.end_step(Stream{stream}); });
           })
      .def("step_count", at_once(&Runtime::step_count))
      .def("set_step_count", at_once(&Runtime::set_step_count));
}

void bind_fields(nb::class_<Closable>& type) {
  type.def("clear", at_once(&Runtime::clear))
      .def("read", after_update<Field, std::size_t, Buffer>(
                       [](Runtime& runtime, RecordId record, Field field, std::size_t first,
                          Buffer values) { runtime.read(record, field, first, span_of(values)); }))
      .def("write",
           after_update<Field, std::size_t, Buffer>(
               [](Runtime& runtime, RecordId record, Field field, std::size_t first,
                  Buffer values) { runtime.write(record, field, first, span_of(values)); }))
      .def("read_master", after_update<std::size_t, Buffer>([](Runtime& runtime, RecordId record,
                                                               std::size_t first, Buffer values) {
             runtime.read_master(record, first, span_of<float>(values));
           }))
      .def("write_master", after_update<std::size_t, Buffer>([](Runtime& runtime, RecordId record,
                                                                std::size_t first, Buffer values) {
             runtime.write_master(record, first, span_of<float>(values));
           }))
      .def("has_remainder", at_once(&Runtime::has_remainder))
      .def("remainder_checksum", after_update<>(&Runtime::remainder_checksum))
      .def("restore_remainder",
           after_update<Buffer, std::uint64_t>(
               [](Runtime& runtime, RecordId record, Buffer values, std::uint64_t checksum) {
                 runtime.restore_remainder(record, span_of(values), checksum);
               }));
}

void bind_turns(nb::class_<Closable>& type) {
  type.def(
          "plan_turns",
          [](const Closable& self, std::size_t count, std::vector<Ids> turns,
             std::vector<std::uint64_t> saved_bytes, std::uint64_t live_bytes) {
            const MicroBatches batches{count, std::move(turns), std::move(saved_bytes), live_bytes};
            const TurnPlan plan =
                self.call([&](Runtime& runtime) { return runtime.plan_turns(batches); });
            return std::tuple(plan.together, plan.stashes, plan.holds_blocks);
          })
      .def("begin_turn", at_once(&Runtime::begin_turn));
}

void bind_activations(nb::class_<Closable>& type) {
  type.def("stash",
           [](const Closable& self, Buffer values, std::uintptr_t stream) {
             return self.call(
                 [&](Runtime& runtime) { return runtime.stash(span_of(values), Stream{stream}); });
           })
      .def("restore",
           [](const Closable& self, StashId stash, Buffer values, std::uintptr_t stream) {
             self.call([&](Runtime& runtime) {
               runtime.restore(stash, span_of(values), Stream{stream});
             });
           })
      .def("drop", at_once(&Runtime::drop));
}

template <typename Result, typename... Arguments>
auto sharded(Result (ShardedRuntime::*method)(Arguments...)) {
  return [method](const Closable& self, Arguments... arguments) {
    return self.call([&](Runtime& runtime) {
      return (dynamic_cast<ShardedRuntime&>(runtime).*method)(arguments...);
    });
  };
}

void bind_ranks(nb::class_<Closable>& type) {
  type.def(nb::init<const Config&, nb::object, int>())
      .def("end_forward", sharded(&ShardedRuntime::end_forward))
      .def("end_backward", sharded(&ShardedRuntime::end_backward))
      .def("defer_reduction", sharded(&ShardedRuntime::defer_reduction))
      .def("share", sharded(&ShardedRuntime::share));
}

Saving save(const Closable& self, const std::filesystem::path& folder,
            const std::vector<NamedRecord>& records, const std::vector<NamedBuffer>& buffers) {
  return self.call([&](Runtime& runtime) {
    std::vector<NamedBytes> others;
    for (const NamedBuffer& named : buffers) {
      const std::span<std::byte> bytes = span_of(named.values);
      others.push_back({named.key, named.info, {bytes.begin(), bytes.end()}});
    }
    return runtime.save(folder, records, std::move(others));
  });
}

void load(const Closable& self, const Checkpoint& checkpoint,
          const std::vector<NamedRecord>& records) {
  const auto interrupted = [] {
    const nb::gil_scoped_acquire acquired;
    return PyErr_CheckSignals() != 0;
  };
  try {
    self.call([&](Runtime& runtime) { runtime.load(checkpoint, records, interrupted); });
  } catch (const CheckpointError&) {
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    throw;
  }
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Lease>(module, "Lease")
      .def("addresses",
           [](const Lease& lease, std::size_t count) {
             std::vector<std::uintptr_t> addresses(count);
             for (std::size_t i = 0; i < count; ++i) {
               addresses[i] = std::bit_cast<std::uintptr_t>(lease[i].data());
             }
             return addresses;
           })
      .def("release", &Lease::release, nb::call_guard<nb::gil_scoped_release>());

  // The tensor owns nothing. `gpu` is negative for host memory.
  module.def("bytes_at", [](Buffer buffer, int gpu) {
    return nb::ndarray<nb::pytorch, std::uint8_t>(
               span_of(buffer).data(), {buffer.second}, nb::handle(), {}, nb::dtype<std::uint8_t>(),
               gpu < 0 ? nb::device::cpu::value : nb::device::cuda::value, std::max(gpu, 0))
        .cast(nb::rv_policy::reference);
  });
  module.def("prefer_huge_pages", [](Buffer buffer) { prefer_huge_pages(span_of(buffer)); });

  nb::class_<Closable> type(module, "Runtime");
  bind_life(type);
  bind_training(type);
  bind_fields(type);
  bind_turns(type);
  bind_activations(type);
  bind_ranks(type);
  type.def("save", &save).def("load", &load);
  Py_AtExit(&Closable::close_all);
}

}  // namespace tierflow::python
