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
    if (entry.offset) return false;
    entry = {{static_cast<PieceId>(id), room_bytes}};
    if (room_bytes > 0 && !policy_.place(entry)) {
      for (Entry& other : entries_) policy_.evict(other);
    }
    return true;
  }

  void forget(std::size_t id) { policy_.evict(entries_[id]); }

 private:
  struct Entry : Tenant {
    static bool filling() { return false; }
  };

  std::deque<Entry> entries_;
  WindowPolicy<Entry> policy_{entries_, [](Entry&, std::size_t) {}, [](Entry&) {}};
};

/// The tensors that a backward pass reads, in order.
std::vector<std::size_t> backward_order(const Model& model, bool recompute) {
  std::vector<std::size_t> order;
  for (std::size_t end = model.uses.size(); end > 0;) {
    const int layer = model.uses[end - 1].layer;
    std::size_t first = end - 1;
    while (first > 0 && model.uses[first - 1].layer == layer) --first;
    for (std::size_t i = first; recompute && layer >= 0 && i < end; ++i) {
      order.push_back(model.uses[i].tensor);
    }
    for (; end > first; --end) {
      if (model.uses[end - 1].share > 0) order.push_back(model.uses[end - 1].tensor);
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
    for (std::size_t tensor = 0; tensor < rank_.wholes.size(); ++tensor) {
      if (!is_trained(rank_.wholes[tensor])) continue;
      gathered_.forget(tensor);
      for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
        window_.forget(i);
        mirror_is_current_[i] = false;
      }
    }
    Moved moved;
    for (std::size_t record = 0; record < rank_.records.size(); ++record) {
      if (!is_own(record) || !is_trained(rank_.records[record])) continue;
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

  Moved weights(const std::vector<std::size_t>& tensors) {
    Moved moved;
    for (const std::size_t tensor : tensors) {
      if (rank_.sharding) {
        if (!gathered_.misses(tensor, rank_.wholes[tensor].bytes(Field::weight))) continue;
        if (rank_.sharding->stage == 3) send(moved, tensor, Field::weight);
      }
      for (auto i = rank_.first_record[tensor]; i < rank_.first_record[tensor + 1]; ++i) {
        fetch(moved, i);
      }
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
      if (!is_trained(rank_.wholes[tensor])) continue;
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
  moved[Route::disk_read] = moved[Route::disk_write] =
      spare(scenario.saved_bytes, plan.activation_bytes / plan.turns.together);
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
  std::vector<std::size_t> forward;
  forward.reserve(model.uses.size());
  for (const WeightUse& use : model.uses) forward.push_back(use.tensor);
  // A layer that is leased whole is fetched once for its recomputation and its backward pass.
  const std::vector<std::size_t> backward =
      backward_order(model, scenario.recompute && !rank.plan.turns.holds_blocks);

  Counter counter(rank, scenario.discrete());
  if (!model.frozen.empty()) {
    // The step before has left some frozen weights in the windows and the mirrors.
    counter.weights(forward);
    counter.weights(backward);
  }
  Traffic traffic{rank.plan.turns.together, waiting_activations(scenario, rank.plan)};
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
