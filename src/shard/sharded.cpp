// How the ranks start and end a sharded runtime, and the calls that only it has.

#include <algorithm>

#include "base/text.h"
#include "shard/host_share.h"
#include "shard/shards.h"

namespace tierflow {

Shards::Shards(std::shared_ptr<Core> started, Channel opened, const Sharding& agreed)
    : core(std::move(started)),
      channel(std::move(opened)),
      sharding(agreed),
      wire(*core->context, channel, sharding),
      tensors(core, sharding),
      gatherer(*core->context, sharding, channel, wire, tensors),
      reducer(*core, sharding, channel, wire, tensors, [this] { meetings.meet(Point::bucket); }),
      values(*core, sharding, channel, wire, tensors, gatherer),
      meetings(*core, channel, gatherer, reducer, values) {
  std::swap(compute_tracer, core->compute_tracer);
  core->may_sum_on_device = false;
  channel.count_stalls_in(core->context->monitor);
}

Shards::~Shards() {
  // The transport must be done with the buffers, and then the device.
  for (const std::function<void()>& finish : std::initializer_list<std::function<void()>>{
           [&] { gatherer.finish(); }, [&] { reducer.complete(); },
           [&] { core->context->device->drain(); }}) {
    try {
      finish();
    } catch (const Error&) {
      // What has failed runs nothing more.
    }
  }
}

void Shards::throw_if_ended() {
  channel.throw_if_ended();
  core->call([] {});
}

ShardedRuntime::ShardedRuntime(std::shared_ptr<Shards> shards) : Runtime(std::move(shards)) {}

void ShardedRuntime::end_forward() {
  auto& shards = static_cast<Shards&>(*backend_);
  shards.call([&] {
    if (shards.sharding.stage == 3) shards.meetings.meet(Point::forward);
  });
}

std::vector<RecordId> ShardedRuntime::end_backward() {
  auto& shards = static_cast<Shards&>(*backend_);
  return shards.call([&] {
    shards.unreduced = true;
    if (!shards.deferring) {
      shards.reduce();
    } else if (!shards.sharding.holds(Side::before, Field::gradient)) {
      shards.meetings.meet(Point::micro_batch);
    }
    return shards.reducer.take_arrivals();
  });
}

void ShardedRuntime::defer_reduction(bool defer) {
  auto& shards = static_cast<Shards&>(*backend_);
  shards.call([&] { shards.deferring = defer; });
}

std::vector<std::string> ShardedRuntime::share(const std::string& text) {
  auto& shards = static_cast<Shards&>(*backend_);
  return shards.call([&] {
    shards.meetings.call("share a value");
    std::vector<std::string> all;
    for (const Message& one : shards.channel.exchange(Message(text))) all.push_back(one.bytes());
    return all;
  });
}

std::shared_ptr<ShardedRuntime> start_sharded(const Config& config, std::shared_ptr<Ranks> ranks,
                                              int stage, Parts parts) {
  if (!ranks) throw ConfigError("a sharded runtime needs ranks");
  Channel channel(std::move(ranks));
  const HostShare own = share_host(config, channel);
  std::shared_ptr<Core> core;
  Sharding mine{channel.rank(), channel.size(), stage};
  channel.propose([&] {
    if (stage < 1 || stage > 3) throw ConfigError(concat("stage=", stage, " must be 1, 2 or 3"));
    core = std::make_shared<Core>(own.config, std::move(parts));
    if (!own.note.empty()) core->context->ledger.note_once(own.note);
    const Budgets& budgets = core->budgets;
    mine.discrete = budgets.discrete;
    mine.least_budget_bytes = sharding_budget_bytes(budgets);
  });
  Sharding agreed = mine;
  for (Message& message : channel.exchange(Message().put(mine))) {
    const auto other = message.take<Sharding>();
    if (other.stage != stage) {
      throw ConfigError(concat("all ranks need one stage, but rank ", mine.rank, " has ", stage,
                               ", and rank ", other.rank, " has ", other.stage));
    }
    if (other.discrete != mine.discrete) {
      throw ConfigError(concat("all ranks need one kind of device, but only one of ranks ",
                               mine.rank, " and ", other.rank, " computes on the cpu"));
    }
    agreed.least_budget_bytes = std::min(agreed.least_budget_bytes, other.least_budget_bytes);
  }
  return std::make_shared<ShardedRuntime>(
      std::make_shared<Shards>(core, std::move(channel), agreed));
}

std::shared_ptr<ShardedRuntime> ShardedRuntime::start(const Config& config,
                                                      std::shared_ptr<Ranks> ranks, int stage) {
  return start_sharded(config, std::move(ranks), stage, {});
}

}  // namespace tierflow
