#include "advise/traffic.h"

#include <algorithm>
#include <deque>

#include "base/rounding.h"
#include "store/window_policy.h"

namespace tierflow::advise {
namespace {

/// A window that nothing fills.
class Ring {
 public:
  Ring(std::size_t size_bytes, std::size_t ids) : entries_(ids) { policy_.resize(size_bytes); }

  /// Whether `id` has to be fetched. One that is larger than the window passes through in tiles.
  bool misses(std::size_t id, std::size_t room_bytes) {
    Entry& entry = entries_[id];
    entry.id = static_cast<PieceId>(id);
    entry.room_bytes = room_bytes;
    if (policy_.order.is_in_round()) policy_.order.used(entry.id);
    if (entry.offset) return false;
    if (room_bytes > 0 && !policy_.place(entry) && !policy_.place(entry, false)) {
      for (Entry& other : entries_) policy_.evict(other);
    }
    return true;
  }

  void forget(std::size_t id) { policy_.evict(entries_[id]); }
  void stepped() { policy_.order.stepped(); }

  /// Returns what is fetched ahead while the micro-batches pass the weights used since the last
  /// call. That may replace a weight which would have been there for the way back.
  std::vector<std::size_t> end_turn() {
    std::vector<std::size_t> ids;
    policy_.look_ahead([](const Entry&) { return true; },
                       [&](const Entry& entry) {
                         if (policy_.lacks_place(&entry)) ids.push_back(entry.id);
                       });
    std::size_t placed = 0;
    while (placed < ids.size() && policy_.place(entries_[ids[placed]])) ++placed;
    ids.resize(placed);
    policy_.order.begin_turn(0, true);
    return ids;
  }

 private:
  struct Entry : Tenant {
    static bool filling() { return false; }
  };

  std::deque<Entry> entries_;
  WindowPolicy<Entry> policy_{entries_, [](Entry&, std::size_t) {}, [](Entry&) {}};
};

/// The tensors that a pass reads, in order, by layer.
using Pass = std::vector<std::vector<std::size_t>>;

Pass forward_order(const Model& model) {
  Pass order;
  for (std::size_t i = 0; i < model.uses.size(); ++i) {
    if (i == 0 || model.uses[i].layer != model.uses[i - 1].layer) order.emplace_back();
    order.back().push_back(model.uses[i].tensor);
  }
  return order;
}

Pass backward_order(const Model& model, std::uint64_t recomputations) {
  Pass order;
  for (std::size_t end = model.uses.size(); end > 0;) {
    const int layer = model.uses[end - 1].layer;
    std::size_t first = end - 1;
    while (first > 0 && model.uses[first - 1].layer == layer) --first;
    std::vector<std::size_t>& tensors = order.emplace_back();
    for (std::uint64_t pass = 0; layer >= 0 && pass < recomputations; ++pass) {
      for (std::size_t i = first; i < end; ++i) tensors.push_back(model.uses[i].tensor);
    }
    for (; end > first; --end) {
      if (model.uses[end - 1].share > 0) tensors.push_back(model.uses[end - 1].tensor);
    }
  }
  return order;
}

/// Calls come in the order of a step, since the windows remember.
class Counter {
 public:
  Counter(const RankPlan& rank, bool discrete)
      : rank_(rank),
        discrete_(discrete),
        window_(rank.plan.window_bytes, rank.records.size()),
        gathered_(rank.gather_window_bytes, rank.wholes.size()),
        mirror_is_current_(rank.records.size()) {}

  Moved update() {
    window_.stepped();
    for (std::size_t tensor = 0; tensor < rank_.wholes.size(); ++tensor) {
      if (!rank_.wholes[tensor].trained()) continue;
      gathered_.forget(tensor);
      for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
        window_.forget(i);
        mirror_is_current_[i] = false;
      }
    }
    Moved moved;
    for (std::size_t record = 0; record < rank_.records.size(); ++record) {
      if (!is_own(record) || !rank_.records[record].trained()) continue;
      if (residence(record) == Residence::summed) {
        moved[Route::download][Field::gradient] += rank_.records[record].bytes(Field::gradient);
      }
      for (const Field field : kFields) {
        if (field == Field::carry) continue;
        moved[Route::disk_read][field] += disk_pages(record, field);
        if (field != Field::gradient) moved[Route::disk_write][field] += disk_pages(record, field);
      }
    }
    if (rank_.sharding && rank_.sharding->stage < 3) publish(moved);
    return moved;
  }

  Moved weights(const Pass& pass) {
    Moved moved;
    for (const std::vector<std::size_t>& layer : pass) {
      for (const std::size_t tensor : layer) use(moved, tensor);
      if (!rank_.plan.turns.holds_blocks || rank_.sharding) continue;
      for (const std::size_t record : window_.end_turn()) load(moved, record, Field::weight);
    }
    return moved;
  }

  [[nodiscard]] Moved gradients(bool is_first, bool is_last) const {
    // Stage 1 keeps whole gradients under `no_sync`, and sends their sums after the last batch.
    const bool keeps = rank_.sharding && rank_.sharding->stage == 1 && !(is_first && is_last);
    Moved moved;
    for (std::size_t record = 0; record < rank_.records.size(); ++record) {
      if (keeps || is_own(record)) {
        if (!is_first) load(moved, record, Field::gradient);
        store(moved, record, Field::gradient);
      }
      if (!keeps || !is_last) continue;
      load(moved, record, Field::gradient);
      if (is_own(record)) {
        store(moved, record, Field::gradient);
      } else if (residence(record) == Residence::device) {
        // It is read through the host.
        moved[Route::download][Field::gradient] += rank_.records[record].bytes(Field::gradient);
        moved[Route::upload][Field::gradient] += rank_.records[record].bytes(Field::gradient);
      }
    }
    if (rank_.sharding && (!keeps || is_last)) {
      for (std::size_t i = 0; i < rank_.wholes.size(); ++i) send(moved, i, Field::gradient);
    }
    return moved;
  }

  void count_carries(Traffic& traffic) const {
    for (std::size_t record = 0; record < rank_.records.size(); ++record) {
      if (!is_own(record)) continue;
      load(traffic.carry_in, record, Field::carry);
      store(traffic.carry_out, record, Field::carry);
    }
  }

 private:
  [[nodiscard]] bool is_own(std::size_t record) const { return rank_.records[record].owned; }
  [[nodiscard]] Residence residence(std::size_t record) const {
    return rank_.plan.placements[record].residence;
  }
  [[nodiscard]] std::uint64_t disk_pages(std::size_t record, Field field) const {
    return round_up(rank_.disk_bytes(record, field), kPageBytes);
  }
  [[nodiscard]] std::uint64_t link_bytes(std::size_t record, Field field) const {
    const bool crosses = discrete_ && !lives_on_device(residence(record), field);
    return crosses ? rank_.records[record].bytes(field) : 0;
  }

  void load(Moved& moved, std::size_t record, Field field) const {
    moved[Route::disk_read][field] += disk_pages(record, field);
    moved[Route::upload][field] += link_bytes(record, field);
  }
  void store(Moved& moved, std::size_t record, Field field) const {
    moved[Route::download][field] += link_bytes(record, field);
    moved[Route::disk_write][field] += disk_pages(record, field);
  }

  /// One part goes to each other rank.
  void send(Moved& moved, std::size_t tensor, Field field) const {
    for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
      if (!is_own(i)) continue;
      moved[Route::send][field] += (rank_.sharding->ranks - 1) * rank_.records[i].bytes(field);
    }
  }

  void use(Moved& moved, std::size_t tensor) {
    if (rank_.sharding) {
      if (!gathered_.misses(tensor, rank_.wholes[tensor].bytes(Field::weight))) return;
      if (rank_.sharding->stage == 3) send(moved, tensor, Field::weight);
    }
    for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
      fetch(moved, i);
    }
  }

  void fetch(Moved& moved, std::size_t record) {
    if (has_mirror(residence(record))) {
      if (!mirror_is_current_[record]) load(moved, record, Field::weight);
      mirror_is_current_[record] = true;
    } else if (link_bytes(record, Field::weight) + disk_pages(record, Field::weight) > 0) {
      const std::uint64_t bytes = round_up(rank_.records[record].bytes(Field::weight),
                                           discrete_ ? kWindowAlignmentBytes : kPageBytes);
      if (window_.misses(record, bytes)) load(moved, record, Field::weight);
    }
  }

  /// Below stage 3, each rank's new weights go to the copies of all others.
  void publish(Moved& moved) {
    for (std::size_t tensor = 0; tensor < rank_.wholes.size(); ++tensor) {
      if (!rank_.wholes[tensor].trained()) continue;
      send(moved, tensor, Field::weight);
      for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
        is_own(i) ? fetch(moved, i) : store(moved, i, Field::weight);
      }
    }
  }

  const RankPlan& rank_;
  bool discrete_;
  Ring window_;
  Ring gathered_;
  std::vector<bool> mirror_is_current_;
};

/// What does not fit in the RAM that is set aside goes on to the disk.
PerRoute<std::uint64_t> waiting_activations(const Scenario& scenario, const Plan& plan) {
  PerRoute<std::uint64_t> moved;
  if (plan.turns.together == 1 || plan.activation_bytes == 0) return moved;
  if (scenario.discrete()) moved[Route::upload] = moved[Route::download] = scenario.saved_bytes;
  if (scenario.disk_bytes == 0) return moved;
  const Pool resident =
      activation_host_pools(plan.activation_bytes, plan.activation_part_bytes, true).resident;
  moved[Route::disk_read] = moved[Route::disk_write] =
      spare(scenario.saved_bytes, resident.bytes() / plan.turns.together);
  return moved;
}

}  // namespace

void add(Moved& total, const Moved& more, std::uint64_t times) {
  for (const Route route : kRoutes) {
    for (const Field field : kFields) total[route][field] += times * more[route][field];
  }
}

std::uint64_t Traffic::groups(std::uint64_t batches) const { return divide_up(batches, together); }

std::vector<Traffic::Repeat> Traffic::backward_passes(std::uint64_t batches) const {
  const std::uint64_t count = groups(batches);
  const std::uint64_t without_carry =
      batches > kPlainTerms ? kPlainTerms / divide_up(batches, count) : count;
  std::vector<Repeat> passes;
  for (std::uint64_t group = 0; group < count; group += passes.back().times) {
    const bool is_last = group + 1 == count;
    if (group == 0) {
      passes.push_back({is_last ? only_backward : first_backward, 1});
    } else {
      passes.push_back({is_last ? last_backward : middle_backward, 1});
    }
    if (group >= without_carry) add(passes.back().moved, carry_out);
    if (group > without_carry) {
      add(passes.back().moved, carry_in);
      if (!is_last) passes.back().times = count - 1 - group;
    }
  }
  return passes;
}

Moved Traffic::step(std::uint64_t batches) const {
  Moved total = update;
  add(total, first_forward);
  add(total, later_forward, groups(batches) - 1);
  for (const Repeat& pass : backward_passes(batches)) add(total, pass.moved, pass.times);
  return total;
}

Traffic count_traffic(const Model& model, const Scenario& scenario, const RankPlan& rank) {
  const Pass forward = forward_order(model);
  Traffic traffic{rank.plan.turns.together, waiting_activations(scenario, rank.plan)};
  // A layer that is leased whole is fetched once for its recomputations and its backward pass.
  // Otherwise each micro-batch of a group goes through all of it to recompute it.
  const bool refetches = scenario.recompute && !rank.plan.turns.holds_blocks;
  const Pass backward = backward_order(
      model, refetches ? divide_up(scenario.batches, traffic.groups(scenario.batches)) : 0);

  Counter counter(rank, scenario.discrete());
  // The steps before have shown the order, and left frozen weights in the windows and the mirrors.
  for (int step = 0; step < 2 && (!model.frozen.empty() || traffic.together > 1); ++step) {
    counter.update();
    counter.weights(forward);
    counter.weights(backward);
  }
  counter.count_carries(traffic);
  traffic.update = counter.update();
  traffic.first_forward = counter.weights(forward);
  traffic.only_backward = traffic.first_backward = counter.weights(backward);
  traffic.later_forward = counter.weights(forward);
  traffic.middle_backward = traffic.last_backward = counter.weights(backward);
  add(traffic.only_backward, counter.gradients(true, true));
  add(traffic.first_backward, counter.gradients(true, false));
  add(traffic.middle_backward, counter.gradients(false, false));
  add(traffic.last_backward, counter.gradients(false, true));
  return traffic;
}

}  // namespace tierflow::advise
