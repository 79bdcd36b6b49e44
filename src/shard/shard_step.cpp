// The calls of a training step. The ranks check that they would take the same step, and each
// updates its own shards.

#include <cmath>
#include <iomanip>

#include "base/text.h"
#include "runtime/arguments.h"
#include "shard/shards.h"

namespace tierflow {
namespace {

/// Ranks with other processors may round a clipping factor differently.
constexpr double kScaleTolerance = 1e-4;

std::string describe(const Hyperparameters& hyper) {
  // Not all digits, since a schedule may round differently on another host.
  return concat(std::setprecision(9), '\n', rule_info(hyper).name, " with lr=", hyper.lr,
                " weight_decay=", hyper.weight_decay, " betas=", hyper.beta1, ',', hyper.beta2,
                " eps=", hyper.eps, " momentum=", hyper.momentum, " dampening=", hyper.dampening,
                hyper.nesterov ? " nesterov" : "", hyper.maximize ? " maximize" : "");
}

bool is_same_scale(double first, double other) {
  return first == other || (std::isnan(first) && std::isnan(other)) ||
         std::abs(first - other) <= kScaleTolerance * std::abs(first);
}

/// Throws on all ranks, unless their shards are those of one gradient.
void check_gradients_alike(Channel& channel, std::span<Sharded* const> tensors) {
  Message mine;
  for (const Sharded* tensor : tensors) mine.put(tensor->history).put(tensor->gradient.scale);
  std::vector<Message> all = channel.exchange(mine);
  for (const Sharded* tensor : tensors) {
    const auto first = all[0].take<GradientHistory>();
    const auto first_scale = all[0].take<double>();
    for (int rank = 1; rank < channel.size(); ++rank) {
      const auto other = all[rank].take<GradientHistory>();
      const auto other_scale = all[rank].take<double>();
      const auto refuse = [&](const char* verb) {
        throw UsageError(concat("ranks 0 and ", rank, " have not ", verb, " the gradient of ",
                                tensor->demand.name,
                                " alike; it is the mean of all ranks, so zero, clip and scale it "
                                "on all or on none"));
      };
      if (other.arrivals != first.arrivals) refuse("zeroed");
      if (!is_same_scale(first.factor, other.factor) || !is_same_scale(first_scale, other_scale)) {
        refuse("scaled");
      }
    }
  }
}

/// Throws on all ranks, unless all would take the same step. Returns its tensors, with room made.
std::vector<Sharded*> agree_on_step(Shards& shards, std::span<const Group> groups, bool ends_step) {
  std::string subject = ends_step ? "step" : "update";
  std::vector<Sharded*> stepped;
  std::vector<Reservation> reservations;
  for (const Group& group : groups) {
    subject += describe(group.hyper);
    for (const RecordId id : group.records) {
      Sharded& tensor = *stepped.emplace_back(&shards.tensors.at(id));
      shards.gatherer.check_unused(tensor, "step");
      subject += concat('\n', tensor.demand.name, " (record ", id, ") after ", tensor.step_count,
                        " steps", tensor.homes[Field::gradient].blank ? ", zeroed" : "");
      reservations.push_back({id, moment_count(group.hyper)});
    }
  }
  shards.meetings.call(subject);

  check_gradients_alike(shards.channel, stepped);
  shards.reserve(demands_with(shards, reservations));
  return stepped;
}

}  // namespace

Grant Shards::acquire(std::span<const Slice> slices, Stream stream) {
  return gatherer.acquire(slices, stream, [&] { meetings.meet(Point::fetch); });
}

void Shards::release(std::span<const PieceId> pieces,
                     std::span<const std::span<const std::byte>> weights, Stream stream) noexcept {
  const auto [lock, done] = core->end_of_use(weights, stream);
  gatherer.release(pieces, done);
}

void Shards::accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                        Stream stream) {
  unreduced = true;
  // Half a gradient cannot be taken back, so every error ends the runtime.
  channel.attempt([&] { reducer.accumulate(tensors[record.id], dtype, bytes, stream, deferring); });
  channel.throw_if_ended();
}

TurnPlan Shards::plan_turns(Turns turns) {
  const std::vector<Demand> wholes = tensors.demands();
  turns.add_exchange(wholes, sharding.gather_window_bytes(wholes));
  meetings.call("accumulate");
  TurnPlan plan;
  channel.attempt([&] { plan = core->call([&] { return core->plan_turns(turns); }); });

  // The order of turns is that of the collectives, so all ranks take the least that any has room
  // for.
  TurnRoom room = core->turn_room();
  room.together = gatherer.is_in_use() ? 1 : plan.together;
  for (Message& message : channel.exchange(Message().put(room))) {
    const auto other = message.take<TurnRoom>();
    room.together = std::min(room.together, other.together);
    room.gather_window_bytes = std::min(room.gather_window_bytes, other.gather_window_bytes);
    room.holds_blocks &= other.holds_blocks;
    room.sum_bytes = std::min(room.sum_bytes, other.sum_bytes);
  }
  channel.attempt([&] {
    const std::size_t window_bytes = std::max(room.gather_window_bytes, turns.gather_window_bytes);
    if (window_bytes != gatherer.window_bytes() && !gatherer.is_in_use())
      gatherer.resize(window_bytes);
    reducer.make_room_for_sums(room);
  });
  channel.exchange();
  return {room.together, plan.stashes, room.holds_blocks};
}

void Shards::begin_turn(std::size_t index, bool more_follow) {
  channel.attempt([&] {
    if (index == 0) reducer.send_sums();
    reducer.hold(more_follow);
    gatherer.begin_turn(index, more_follow);
    core->call([&] { core->begin_turn(index, false); });
  });
  channel.throw_if_ended();
}

GradientInfo Shards::gradient_info(Record& record) {
  reduce();
  return info_of(record.gradient);
}

void Shards::scale_gradient(Record& record, double factor) {
  Sharded& tensor = tensors[record.id];
  reduce();
  if (tensor.homes[Field::gradient].blank && std::isfinite(factor)) return;
  tensors.reserve(tensor, Field::gradient);
  tensors.for_each_own(tensor, [&](Record& own) { core->scale_gradient(own, factor); });
  tensor.homes[Field::gradient].blank = false;
  tensor.gradient.scale *= factor;
  tensor.history.factor *= factor;
}

void Shards::update(std::span<const Group> groups, Stream stream, bool ends_step) {
  reduce();
  const std::vector<Sharded*> stepped = agree_on_step(*this, groups, ends_step);
  std::vector<Group> own_groups;
  for (const Group& group : groups) {
    Group& own_group = own_groups.emplace_back(Group{group.hyper, {}});
    for (const RecordId id : group.records) {
      Sharded& tensor = tensors[id];
      channel.attempt([&] {
        tensors.for_each_own(tensor, [&](Record& own) {
          own.step_count = tensor.step_count;
          own_group.records.push_back(own.id);
        });
      });
      tensor.awaited_checksum.reset();
      tensor.history.factor = 1;
      tensor.homes[Field::weight].blank = false;
      count_update(tensor, group.hyper);
    }
  }
  channel.attempt([&] { core->call([&] { core->update(own_groups, stream, ends_step); }); });
  if (ends_step) gatherer.stepped();
  for (const Sharded* tensor : stepped) values.publish(*tensor, {0, tensor->stripes.size()});
  channel.exchange();
}

bool Shards::wait(std::span<Record* const> records, Runtime::Timeout timeout) {
  std::vector<RecordId> own;
  for (const Record* record : records) {
    tensors.for_each_own(tensors[record->id], [&](const Record& part) { own.push_back(part.id); });
  }
  return tensors.local.wait(own, timeout);
}

bool Shards::synchronize(Runtime::Timeout timeout) {
  if (!tensors.local.synchronize(timeout)) return false;
  meetings.meet(Point::synchronize);
  gatherer.finish();
  reducer.complete();
  channel.throw_if_ended();
  return tensors.local.synchronize();
}

}  // namespace tierflow
