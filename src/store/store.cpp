#include "store/store.h"

#include <algorithm>
#include <utility>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

Block::Kind kind_of(Residence residence, Field field) {
  if (lives_on_device(residence, field)) return Block::Kind::device;
  // Optimizer state never meets the device's copies, and pinning it would take seconds.
  const bool is_state = std::ranges::find(kStateFields, field) != kStateFields.end();
  return is_state ? Block::Kind::host : Block::Kind::pinned;
}

}  // namespace

Record& Store::at(RecordId id) {
  if (id >= records_.size()) {
    throw UsageError(concat("there is no record ", id, "; this runtime has ", records_.size()));
  }
  if (records_[id].removed) {
    throw UsageError(concat(records_[id].demand.name, " was released"));
  }
  return records_[id];
}

std::vector<Demand> Store::demands() const {
  std::vector<Demand> demands;
  demands.reserve(records_.size());
  for (const Record& record : records_) {
    demands.push_back(record.demand);
    demands.back().element_bytes[Field::carry] = 0;
    demands.back().highest = std::max(record.residence, Residence::mirrored);
  }
  return demands;
}

void Store::apply(std::span<const Demand> demands, const Plan& plan) {
  const std::vector<Demand> carried = plan.carries ? with_carries(demands) : std::vector<Demand>();
  if (plan.carries) demands = carried;
  if (!demands.empty()) io_.allocate();
  while (records_.size() < demands.size()) {
    Record& record = records_.emplace_back();
    record.id = static_cast<RecordId>(records_.size() - 1);
    record.demand = demands[record.id];
    for (const Field field : kFields) record.homes[field] = {record.demand.name, field};
  }

  leave_files(demands);
  const std::vector<Move> moves = moves_for(demands, plan);
  find_disk_space(moves);
  for (const Move& move : moves) shrink(move);
  change_tiers(moves, plan.device_budget_bytes);
  for (const Move& move : moves) grow(move);

  for (Record& record : records_) {
    if (record.id < demands.size()) {
      record.demand.element_bytes = demands[record.id].element_bytes;
      record.residence = plan.placements[record.id].residence;
    }
  }
  while (records_.size() > demands.size()) records_.pop_back();
  context_.device->drain();
}

void Store::start_from(Record& record, FilePlace place) {
  Home& home = record.homes[Field::weight];
  const std::size_t size_bytes = record.demand.in_file ? home.memory_bytes() : home.size_bytes;
  io_.fill(home, place, 0, size_bytes);
  home.blank = false;
  if (record.demand.in_file) home.origin = std::move(place);
}

void Store::prepare_to_leave_file(Record& record) {
  Home& home = record.homes[Field::weight];
  if (home.origin.file && home.memory_bytes() < home.size_bytes && !home.disk_offset_bytes) {
    home.disk_offset_bytes = context_.disk->allocate(round_up(home.size_bytes, kPageBytes));
  }
}

void Store::leave_file(Record& record, bool keeps_values) {
  Home& home = record.homes[Field::weight];
  prepare_to_leave_file(record);
  record.demand.in_file = false;
  const FilePlace place = std::exchange(home.origin, {});
  if (place.file && keeps_values) io_.fill(home, place, home.memory_bytes(), home.size_bytes);
}

void Store::leave_files(std::span<const Demand> demands) {
  std::vector<Record*> leaving;
  std::uint64_t swap_bytes = 0;
  for (Record& record : records_) {
    const Home& home = record.homes[Field::weight];
    if (!record.demand.in_file || record.id >= demands.size()) continue;
    if (demands[record.id].bytes(Field::weight) == 0) continue;
    const bool is_in_memory = home.memory_bytes() == home.size_bytes;
    // One that is whole in memory has lost nothing with its file.
    const bool is_lost = is_in_memory && home.origin.file && home.origin.file->changed();
    if (demands[record.id].stays_in_file() && !is_lost) continue;
    leaving.push_back(&record);
    if (!is_in_memory) swap_bytes += round_up(home.size_bytes, kPageBytes);
  }
  if (swap_bytes > 0) context_.disk->reserve(swap_bytes);
  for (Record* record : leaving) leave_file(*record, true);
}

std::vector<Store::Move> Store::moves_for(std::span<const Demand> demands, const Plan& plan) {
  std::vector<Move> moves;
  for (Record& record : records_) {
    if (record.id >= demands.size()) {
      for (Home& home : record.homes.values) moves.push_back({&home, 0, 0, Block::Kind::host});
      continue;
    }
    const Demand& demand = demands[record.id];
    const Placement& placement = plan.placements[record.id];
    for (const Field field : kFields) {
      moves.push_back({&record.homes[field], demand.bytes(field),
                       placement.memory_elements[field] * demand.element_bytes[field],
                       kind_of(placement.residence, field),
                       field == Field::weight && record.demand.in_file});
    }
  }
  return moves;
}

void Store::find_disk_space(std::span<const Move> moves) {
  const auto needed_bytes = [](const Move& move) {
    const bool needs =
        move.memory_bytes < move.size_bytes && !move.home->disk_offset_bytes && !move.in_file;
    return needs ? round_up(move.size_bytes, kPageBytes) : 0;
  };
  std::uint64_t total_bytes = 0;
  for (const Move& move : moves) total_bytes += needed_bytes(move);
  if (total_bytes == 0) return;
  context_.disk->reserve(total_bytes);
  for (const Move& move : moves) {
    if (const std::uint64_t bytes = needed_bytes(move)) {
      move.home->disk_offset_bytes = context_.disk->allocate(bytes);
      move.home->size_bytes = move.size_bytes;
    }
  }
}

void Store::shrink(const Move& move) {
  Home& home = *move.home;
  if (move.size_bytes == 0) {
    if (home.disk_offset_bytes) {
      context_.disk->free(*home.disk_offset_bytes, round_up(home.size_bytes, kPageBytes));
    }
    home = {home.tensor, home.field};
  }
  home.size_bytes = move.size_bytes;
  if (home.memory.on_device() || move.memory_bytes >= home.memory_bytes()) return;
  if (!home.blank && !home.origin.file) {
    context_.disk->run(home.transfer(nvme::Direction::write, move.memory_bytes,
                                     home.memory.pages().subspan(move.memory_bytes)));
  }
  if (move.memory_bytes == 0) {
    home.memory = {};
  } else {
    home.memory.resize(move.memory_bytes);
  }
}

void Store::change_tiers(std::span<const Move> moves, std::uint64_t device_bytes) {
  std::vector<const Move*> ups;
  std::vector<const Move*> downs;
  for (const Move& move : moves) {
    Home& home = *move.home;
    const bool goes_up = move.kind == Block::Kind::device;
    if (home.size_bytes == 0 || home.memory.on_device() == goes_up) continue;
    if (home.blank || (home.origin.file && !goes_up)) {
      home.memory = {};
    } else {
      (goes_up ? ups : downs).push_back(&move);
    }
  }
  // Each makes room for the other kind, so they take turns.
  auto down = downs.begin();
  for (const Move* up : ups) {
    const std::uint64_t cost_bytes = device_cost(up->size_bytes, context_.device->granule_bytes());
    while (down != downs.end() &&
           context_.ledger.current_bytes[Tier::device] + cost_bytes > device_bytes) {
      change_tier(**down++);
    }
    change_tier(*up);
  }
  while (down != downs.end()) change_tier(**down++);
}

void Store::change_tier(const Move& move) {
  Home& home = *move.home;
  Home moved{home.tensor, home.field, home.size_bytes,
             Block(context_, move.kind, move.memory_bytes), home.disk_offset_bytes};
  io_.copy(home, moved);
  home.memory = std::move(moved.memory);
}

void Store::grow(const Move& move) {
  Home& home = *move.home;
  const std::size_t before_bytes = home.memory_bytes();
  if (move.memory_bytes <= before_bytes) return;
  if (before_bytes == 0) {
    home.memory = Block(context_, move.kind, move.memory_bytes);
  } else {
    home.memory.resize(move.memory_bytes);
  }
  if (!home.blank) {
    context_.disk->run(home.transfer(nvme::Direction::read, before_bytes,
                                     home.memory.pages().subspan(before_bytes)));
  }
}

}  // namespace tierflow
