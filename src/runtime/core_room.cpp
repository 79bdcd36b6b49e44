// Adds and removes records, makes room for their fields, and follows the card.

#include <algorithm>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "runtime/arguments.h"
#include "runtime/core.h"

namespace tierflow {

DeviceBudget::Card Core::card() const {
  return {budgets.device_bytes, context->ledger.current_bytes[Tier::device],
          context->device->free_bytes()};
}

Plan Core::plan_for(std::span<const Demand> demands, Budgets within,
                    std::optional<std::uint64_t> wanted_bytes) {
  if (!device_budget_) return make_plan(demands, within);
  const DeviceBudget::Card now = card();
  const std::uint64_t reach_bytes = now.own_bytes + now.free_bytes;
  within.device_bytes =
      std::max(grown_device_bytes(reach_bytes), std::min(now.budget_bytes, reach_bytes));
  try {
    return make_plan_near(demands, within, wanted_bytes.value_or(device_budget_->for_more(now)));
  } catch (const CapacityError& refusal) {
    if (!std::string_view(refusal.what()).starts_with("device tier")) throw;
    throw CapacityError(concat("device tier: ", context->device->name(), " is full, with only ",
                               format_size(now.free_bytes),
                               R"( free; end what else uses it, or pass device="cpu")"));
  }
}

Review Core::review(const DeviceUse& use) {
  if (!budgets.discrete) return {};
  if (!budget_is_given_ && !device_budget_) device_budget_.emplace();
  const std::uint64_t own_bytes = context->ledger.current_bytes[Tier::device];
  // Growing can wait for the next step, and may no longer be safe. Shrinking stays due.
  if (wanted_bytes_ >= own_bytes) wanted_bytes_.reset();
  if (device_budget_ && store.size() > 0) {
    if (const auto bytes = device_budget_->review(use, card())) {
      wanted_bytes_ = std::min(*bytes, wanted_bytes_.value_or(*bytes));
    }
  }
  if (use.moment == DeviceUse::Moment::step && accumulates_ && may_sum_on_device &&
      !budgets.accumulates && !any_leased()) {
    budgets.accumulates = true;
    if (!wanted_bytes_) wanted_bytes_ = budgets.device_bytes;
  }
  // Giving back a few weights would not help.
  const bool holds_much = own_bytes > use.held_bytes / 32;
  return {wanted_bytes_ && !any_leased(), device_budget_ && device_budget_->unsure() && holds_much};
}

bool Core::any_leased() {
  const Monitor::Lock lock = context->monitor.lock();
  return std::ranges::any_of(store.records(),
                             [](const Record& record) { return record.leases > 0; });
}

void Core::rebalance() {
  if (!wanted_bytes_ || any_leased()) return;
  const std::uint64_t wanted_bytes = *std::exchange(wanted_bytes_, std::nullopt);
  const std::uint64_t own_bytes = context->ledger.current_bytes[Tier::device];
  std::vector<Demand> demands = store.demands();
  if (wanted_bytes >= own_bytes) {
    for (Demand& demand : demands) demand.highest = Residence::device;
  }
  try {
    const Plan plan = plan_for(demands, budgets, wanted_bytes);
    if (own_bytes > plan.device_budget_bytes || plan.window_bytes > plan_.window_bytes ||
        !std::ranges::equal(plan.placements, plan_.placements, {}, &Placement::residence,
                            &Placement::residence)) {
      change_plan(demands, plan);
    }
  } catch (const CapacityError& refusal) {
    context->ledger.note_once(
        concat("records could not be moved to suit the run: ", refusal.what()));
  }
  if (device_budget_) device_budget_->changed(wanted_bytes, card());
}

void Core::change_plan(const std::vector<Demand>& demands, const Plan& plan) {
  saver_.wait();
  {
    Monitor::Lock lock = context->monitor.lock();
    for (const Record& record : store.records()) check_not_leased(lock, record, "plan again");
    pipeline.wait_for_all(lock);
  }
  cache.pause();
  gradients.flush();
  gradients.fetch_summaries();
  context->device->drain();
  for (Record& record : store.records()) {
    for (Home& home : record.homes.values) home.hazards = {};
  }

  const std::vector<Demand> before = store.demands();
  try {
    rearrange(demands, plan);
  } catch (const CapacityError& refusal) {
    try {
      rearrange(before, plan_);
    } catch (const CapacityError&) {
      throw Error(concat(refusal.what(), "; the memory held before could not be taken again"));
    }
    if (!give_up_room_for_sums(plan)) throw;
    return change_plan(demands, plan_for(demands, budgets));
  }
  plan_ = plan;
  budgets.device_bytes = plan.device_budget_bytes;
  if (device_budget_) device_budget_->planned();
}

void Core::rearrange(const std::vector<Demand>& demands, const Plan& plan) {
  activations.detach(plan);
  cache.detach();
  gradients.detach();
  pipeline.detach();
  store.apply(demands, plan);
  pipeline.attach(plan);
  gradients.attach(plan);
  cache.attach(plan);
  activations.attach(plan);
}

FilePlace Core::open_place(const TensorSpec& spec, const Demand& demand) {
  if (spec.file.empty()) return {};
  std::shared_ptr<const WeightFile> file = weight_files_[spec.file].lock();
  if (!file || !file->is_at(spec.file)) {
    weight_files_[spec.file] = file = std::make_shared<WeightFile>(spec.file);
  }
  if (demand.bytes(Field::weight) > spare(file->size_bytes(), spec.file_offset_bytes)) {
    throw CheckpointError(concat(spec.file.string(), " ends before ", spec.name, " does"));
  }
  return {std::move(file), spec.file_offset_bytes};
}

std::vector<RecordId> Core::add(std::span<const TensorSpec> specs) {
  std::vector<Demand> demands = store.demands();
  std::vector<RecordId> ids;
  std::vector<FilePlace> places;
  for (const TensorSpec& spec : specs) {
    ids.push_back(static_cast<RecordId>(demands.size()));
    Demand& demand = demands.emplace_back(demand_of(spec));
    demand.in_file = demand.stays_in_file() && context->disk != nullptr;
    places.push_back(open_place(spec, demand));
  }
  change_plan(demands, plan_for(demands, budgets));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    set_types(store.at(ids[i]), specs[i]);
    if (places[i].file) store.start_from(store.at(ids[i]), std::move(places[i]));
  }
  if (device_budget_) device_budget_->tensors_added();
  return ids;
}

void Core::expect(std::span<const TensorSpec> specs, std::span<const Field> wanted) {
  std::vector<Demand> demands = store.demands();
  for (const TensorSpec& spec : specs) demands.push_back(demand_of(spec, wanted));
  Budgets bare = budgets;  // What accumulation has been given would give way.
  bare.long_sums = false;
  bare.turns = {};
  expect(demands, bare);
}

void Core::expect(std::span<const Demand> demands, const Budgets& within) {
  const std::uint64_t disk_bytes = plan_for(demands, within).bytes[Tier::disk];
  if (Disk* disk = context->disk.get()) disk->reserve(spare(disk_bytes, disk->used_bytes()));
}

void Core::remove(std::span<const RecordId> records) {
  // The others stay where they are, so that this cannot run out of room.
  std::vector<Demand> demands = store.demands();
  for (const RecordId id : records) demands[store.at(id).id].element_bytes = {};
  try {
    change_plan(demands, Plan(plan_));
  } catch (const CapacityError& refusal) {
    // Their values are gone, so this must not pass for a call that changed nothing.
    throw Error(concat(refusal.what(), "; the memory held before could not be taken again"));
  }
  const Monitor::Lock lock = context->monitor.lock();
  for (const RecordId id : records) {
    Record& record = store.records()[id];
    record.removed = true;
    record.edits.reset();
    record.demand.elements = 0;
    record.residence = plan_.placements[id].residence = Residence::device;
  }
}

void Core::reserve(std::span<const Reservation> reservations) {
  std::vector<Demand> demands;
  for (const Reservation& reservation : reservations) {
    const Record& record = store.at(reservation.record);
    for (const Field field : fields_for(reservation.moments)) {
      if (record.demand.element_bytes[field] == record.bytes_each(field)) continue;
      if (demands.empty()) demands = store.demands();
      demands[record.id].element_bytes[field] = record.bytes_each(field);
    }
  }
  if (!demands.empty()) change_plan(demands, plan_for(demands, budgets));
}

void Core::reserve(Record& record, Field field) {
  if (record.demand.element_bytes[field] == record.bytes_each(field)) return;
  std::vector<Demand> demands = store.demands();
  demands[record.id].element_bytes[field] = record.bytes_each(field);
  change_plan(demands, plan_for(demands, budgets));
}

void Core::retype_moments(std::span<const NewMomentType> changes) {
  std::vector<Demand> demands = store.demands();
  for (const NewMomentType& change : changes) {
    for (const Field moment : moment_fields(2)) demands[change.record].element_bytes[moment] = 0;
  }
  if (demands != store.demands()) change_plan(demands, Plan(plan_));
  for (const NewMomentType& change : changes) store.at(change.record).moment_type = change.type;
}

}  // namespace tierflow
