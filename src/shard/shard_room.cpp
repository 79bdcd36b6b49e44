// Adds tensors and makes room for them, on all ranks or on none.

#include <algorithm>

#include "base/text.h"
#include "runtime/arguments.h"
#include "shard/shards.h"

namespace tierflow {
namespace {

std::string describe(std::span<const TensorSpec> specs) {
  std::string text;
  for (const TensorSpec& spec : specs) {
    if (spec.packed) {
      text += concat('\n', spec.name, " with ", spec.elements, " packed bytes");
      continue;
    }
    text += concat('\n', spec.name, " with ", spec.elements, " elements in ",
                   format::name_of(spec.dtype), spec.with_remainder ? ", a master" : "",
                   ", gradients in ", format::name_of(spec.gradient_dtype), " and moments of ",
                   moment_bytes(spec.moment_type), " bytes");
  }
  return text;
}

std::size_t window_bytes_with(Shards& shards, std::span<const TensorSpec> specs) {
  std::vector<Demand> wholes = shards.tensors.demands();
  for (const TensorSpec& spec : specs) wholes.push_back(demand_of(spec));
  return shards.sharding.gather_window_bytes(wholes);
}

Budgets budgets_with(Shards& shards, std::size_t window_bytes) {
  Budgets budgets = shards.core->budgets;
  budgets.aside_bytes = shards.sharding.aside_bytes(window_bytes, budgets.device_granule_bytes);
  return budgets;
}

/// Each rank removes a tensor in its own time, as a garbage collector does.
void free_unused(Shards& shards) {
  std::vector<RecordId> everywhere = shards.tensors.unused();
  for (Message& message : shards.channel.exchange(Message().put_all(everywhere))) {
    const auto theirs = message.take_all<std::vector<RecordId>>();
    std::erase_if(everywhere, [&](RecordId id) { return !std::ranges::binary_search(theirs, id); });
  }
  shards.channel.attempt([&] {
    for (const RecordId id : everywhere) {
      shards.gatherer.invalidate(id);
      shards.reducer.clear(shards.tensors[id]);
    }
    shards.tensors.free(everywhere);
  });
}

}  // namespace

std::vector<Demand> demands_with(Shards& shards, std::span<const Reservation> reservations) {
  std::vector<Demand> wholes = shards.tensors.demands();
  for (const Reservation& one : reservations) {
    for (const Field field : fields_for(one.moments)) {
      wholes[one.record].element_bytes[field] = shards.tensors[one.record].bytes_each(field);
    }
  }
  return wholes;
}

std::vector<RecordId> Shards::add(std::span<const TensorSpec> specs) {
  const std::size_t new_bytes = window_bytes_with(*this, specs);
  meetings.call("add tensors" + describe(specs));
  free_unused(*this);

  const std::size_t count = tensors.size();
  const std::size_t old_bytes = gatherer.window_bytes();
  try {
    channel.agree([&] {
      if (new_bytes != old_bytes) gatherer.resize(0);
      core->call([&] { core->budgets = budgets_with(*this, new_bytes); });
      tensors.add(specs);
      core->call([&] { wire.allocate(); });
      if (new_bytes != old_bytes) gatherer.resize(new_bytes);
    });
  } catch (const Error&) {
    channel.attempt([&] {
      tensors.keep_first(count);
      core->call([&] { core->budgets = budgets_with(*this, old_bytes); });
      if (gatherer.window_bytes() != old_bytes) gatherer.resize(old_bytes);
    });
    throw;
  }
  std::vector<RecordId> ids;
  while (ids.size() < specs.size()) ids.push_back(static_cast<RecordId>(count + ids.size()));
  return ids;
}

void Shards::remove(std::span<const RecordId> records) {
  for (const RecordId id : records) gatherer.check_unused(tensors.at(id), "remove it");
  for (const RecordId id : records) tensors[id].removed = true;
}

void Shards::expect(std::span<const TensorSpec> specs, std::span<const Field> wanted) {
  std::vector<Demand> wholes;
  for (const TensorSpec& spec : specs) wholes.push_back(demand_of(spec, wanted));
  meetings.call("make room for tensors" + describe(specs));
  channel.agree([&] {
    core->call([&] {
      std::vector<Demand> demands = core->store.demands();
      for (Demand& part : sharding.demands(wholes)) demands.push_back(std::move(part));
      core->expect(demands, budgets_with(*this, window_bytes_with(*this, specs)));
    });
  });
}

void Shards::retype_moments(std::span<const NewMomentType> changes) {
  std::string subject = "change the type of moments";
  std::vector<NewMomentType> local;
  for (const NewMomentType& change : changes) {
    const Sharded& tensor = tensors[change.record];
    subject += concat('\n', tensor.demand.name, " to ", moment_bytes(change.type), " bytes");
    tensors.for_each_own(tensor, [&](Record& own) { local.push_back({own.id, change.type}); });
  }
  meetings.call(subject);
  channel.attempt([&] { core->call([&] { core->retype_moments(local); }); });
  for (const NewMomentType& change : changes) {
    Sharded& tensor = tensors[change.record];
    tensor.moment_type = change.type;
    for (const Field moment : moment_fields(2)) {
      tensor.demand.element_bytes[moment] = 0;
      Fields::clear(tensor, moment);
    }
  }
  channel.exchange();
}

void Shards::reserve(std::span<const Reservation> reservations) {
  std::string subject = "make room for training";
  for (const Reservation& one : reservations) {
    subject += concat('\n', tensors.at(one.record).demand.name, " with ",
                      fields_for(one.moments).size(), " fields");
  }
  meetings.call(subject);
  free_unused(*this);
  const std::vector<Demand> wholes = demands_with(*this, reservations);
  channel.agree([&] { tensors.make_room(wholes); });
  tensors.settle(wholes);
}

}  // namespace tierflow
