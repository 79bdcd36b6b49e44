#include "shard/reducer.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/rounding.h"

namespace tierflow {
namespace {

constexpr std::size_t kEntryAlignmentBytes = 32;

std::size_t entry_bytes(const Sharded& tensor, const Stripe& stripe) {
  return round_up(stripe.part_elements * element_bytes(tensor.gradient_dtype),
                  kEntryAlignmentBytes);
}

}  // namespace

void Reducer::accumulate(Sharded& tensor, DType dtype, std::span<const std::byte> values,
                         Stream stream, bool may_keep) {
  const bool is_first = !sums_.contains(tensor.id);
  if (is_first) {
    if (sums_.empty()) used_sum_bytes_ = 0;
    const DType sum_type = sums_are_wide_ ? DType::fp32 : tensor.gradient_dtype;
    const std::size_t size_bytes = tensor.demand.elements * element_bytes(sum_type);
    if (!holding_ || values.empty() || used_sum_bytes_ + size_bytes > sum_memory_.bytes().size()) {
      return pass_on(tensor, dtype, values, stream, may_keep || holding_);
    }
    sums_[tensor.id] = {sum_type, sum_memory_.bytes().subspan(used_sum_bytes_, size_bytes)};
    used_sum_bytes_ += round_up(size_bytes, kWindowAlignmentBytes);
  }
  Sum& sum = sums_.at(tensor.id);
  sum.stream = stream;
  sum.may_keep = may_keep;
  wait_for(device_, stream, cast_, Wait::cast_after_cast);
  device_.accumulate(stream, {sum.dtype, dtype, sum.values, values, !is_first},
                     wire_.unread_summary(1));
  cast_ = device_.record(stream);
  if (!holding_) send_sum(tensor);
}

void Reducer::send_sum(Sharded& tensor) {
  const Sum sum = sums_.extract(tensor.id).mapped();
  device_.note_compute_read(sum.stream, sum.values);
  pass_on(tensor, sum.dtype, sum.values, sum.stream, sum.may_keep);
  wait_for(device_, sum.stream, cast_, Wait::cast_after_cast);
  cast_ = device_.record(sum.stream);
}

void Reducer::send_sums() {
  while (!sums_.empty()) send_sum(tensors_[sums_.rbegin()->first]);
}

void Reducer::make_room_for_sums(const TurnRoom& room) {
  sums_are_wide_ = room.together > kPlainTerms;
  if (room.sum_bytes == sum_memory_.bytes().size() || !sums_.empty()) return;
  device_.drain();
  sum_memory_ = {};
  sum_memory_ = Block(*core_.context, sharding_.discrete ? Block::Kind::device : Block::Kind::host,
                      room.sum_bytes);
}

void Reducer::pass_on(Sharded& tensor, DType dtype, std::span<const std::byte> values,
                      Stream stream, bool may_keep) {
  const std::size_t each = element_bytes(dtype);
  const auto of = [&](Range range) {
    return values.subspan(range.first * each, range.count * each);
  };
  if (!sharding_.holds(Side::before, Field::gradient) || !(may_keep || tensor.backlog)) {
    return push(tensor, stream, [&](const Stripe& stripe, int owner, std::span<std::byte> to) {
      const std::span<const std::byte> part = of(stripe.of(Side::own, owner));
      if (dtype == tensor.gradient_dtype) return device_.copy_in(stream, to, part);
      wait_for(device_, stream, cast_, Wait::cast_after_cast);
      device_.accumulate(stream, {tensor.gradient_dtype, dtype, to, part}, wire_.unread_summary(1));
      cast_ = device_.record(stream);
    });
  }

  touch(tensor);
  tensor.backlog = true;
  for (const HeldStripe& stripe : tensor.stripes) {
    for (const Side side : kSides) {
      const std::span<const std::byte> part = of(stripe.of(side, sharding_.rank));
      if (part.empty()) continue;
      side == Side::own ? add_to_own(*stripe.records[side], dtype, part, stream)
                        : tensors_.local.accumulate(*stripe.records[side], dtype, part, stream);
    }
  }
  if (!may_keep) send_backlog(tensor);
}

void Reducer::send_backlog() {
  for (auto id = static_cast<RecordId>(tensors_.size()); id-- > 0;) {
    if (tensors_[id].backlog) send_backlog(tensors_[id]);
  }
}

void Reducer::send_backlog(Sharded& tensor) {
  const Stream stream = device_.upload_stream();
  push(tensor, stream, [&](const HeldStripe& stripe, int owner, std::span<std::byte> to) {
    if (owner == sharding_.rank) return device_.zero(stream, to);  // It is there already.
    const Side side = owner < sharding_.rank ? Side::before : Side::after;
    const std::size_t first =
        stripe.of(Side::own, owner).first - stripe.of(side, sharding_.rank).first;
    wire_.put(to, Field::gradient, [&](std::span<std::byte> values) {
      tensors_.local.read(*stripe.records[side], Field::gradient, first, values);
    });
  });
  for (const HeldStripe& stripe : tensor.stripes) {
    for (const Side side : {Side::before, Side::after}) {
      if (stripe.records[side]) tensors_.local.clear(*stripe.records[side], Field::gradient);
    }
  }
  // What the others send is no further micro-batch.
  tensors_.for_each_own(tensor,
                        [](Record& own) { own.gradient.terms = spare(own.gradient.terms, 1); });
  tensor.backlog = false;
}

void Reducer::push(const Sharded& tensor, Stream stream, const Fill& fill) {
  const std::size_t each = element_bytes(tensor.gradient_dtype);
  for (std::size_t index = 0; index < tensor.stripes.size(); ++index) {
    const HeldStripe& stripe = tensor.stripes[index];
    if (used_bytes_ + entry_bytes(tensor, stripe) > sharding_.cell_bytes()) meet_();
    wait_for(device_, stream, free_, Wait::fill_after_send);
    for (int owner = 0; owner < sharding_.ranks; ++owner) {
      const std::size_t size_bytes = stripe.of(Side::own, owner).count * each;
      if (size_bytes == 0) continue;
      fill(stripe, owner, wire_.cell(filling_, owner).subspan(used_bytes_, size_bytes));
    }
    wait_for(device_, device_.download_stream(), device_.record(stream), Wait::send_after_fill);
    pending_.push_back({tensor.id, static_cast<std::uint32_t>(index), used_bytes_});
    used_bytes_ += entry_bytes(tensor, stripe);
  }
}

void Reducer::send(std::vector<Entries> all) {
  pending_.clear();
  const bool was_used = std::exchange(used_bytes_, 0) > 0;
  std::size_t most_bytes = 0;
  for (const Entries& entries : all) {
    for (const Entry& entry : entries) {
      Sharded& tensor = tensors_[entry.tensor];
      most_bytes = std::max(
          most_bytes, entry.offset_bytes + entry_bytes(tensor, tensor.stripes.at(entry.stripe)));
      channel_.attempt([&] { touch(tensor); });
      arrivals_.insert(tensor.id);
      ++tensor.history.arrivals;
    }
  }
  if (most_bytes == 0) {
    // What was cleared may still be on its way into the bucket.
    if (was_used) channel_.attempt([&] { free_ = device_.record(device_.download_stream()); });
    return;
  }
  complete();
  using Bucket = Wire::Bucket;
  flight_ = {wire_.all_to_all(Bucket::gradients_in, filling_, most_bytes, Field::gradient,
                              device_.download_stream()),
             filling_, std::move(all)};
  filling_ = filling_ == Bucket::gradients0 ? Bucket::gradients1 : Bucket::gradients0;
}

void Reducer::complete() {
  if (!flight_) return;
  const Flight flight = *std::exchange(flight_, std::nullopt);
  wire_.finish(flight.ticket, device_.download_stream());
  channel_.attempt([&] {
    add_arrived(flight);
    free_ = device_.record(device_.download_stream());
  });
}

void Reducer::add_arrived(const Flight& flight) {
  const Stream stream = device_.download_stream();
  // A stripe that comes twice is added twice, as it would be from two buckets.
  std::map<std::tuple<RecordId, std::uint32_t, int>, std::vector<std::span<const std::byte>>>
      arrived;
  for (int rank = 0; rank < sharding_.ranks; ++rank) {
    const std::span<const std::byte> cell =
        wire_.cell(rank == sharding_.rank ? flight.from : Wire::Bucket::gradients_in, rank);
    std::map<std::pair<RecordId, std::uint32_t>, int> seen;
    for (const Entry& entry : flight.entries[rank]) {
      const int earlier = seen[{entry.tensor, entry.stripe}]++;
      arrived[{entry.tensor, entry.stripe, earlier}].push_back(cell.subspan(entry.offset_bytes));
    }
  }

  for (const auto& [place, parts] : arrived) {
    const Sharded& tensor = tensors_[std::get<0>(place)];
    if (tensor.stripes.empty()) continue;
    const HeldStripe& stripe = tensor.stripes[std::get<1>(place)];
    const std::size_t count = stripe.of(Side::own, sharding_.rank).count;
    if (count == 0) continue;
    cpu_adam::Accumulation sum{DType::fp32, tensor.gradient_dtype,
                               wire_.sum_cell().first(count * sizeof(float))};
    for (const std::span<const std::byte> part : parts) {
      sum.incoming = part.first(count * element_bytes(tensor.gradient_dtype));
      device_.accumulate(stream, sum, wire_.unread_summary(0));
      sum.add = true;
    }
    device_.note_compute_read(stream, sum.total);
    add_to_own(*stripe.records[Side::own], DType::fp32, sum.total, stream);
  }
}

void Reducer::add_to_own(RecordId own, DType dtype, std::span<const std::byte> values,
                         Stream stream) {
  // The record holds the sum, and the division is folded into the update.
  tensors_.local.scale_gradient(own, sharding_.ranks);
  tensors_.local.accumulate(own, dtype, values, stream);
  tensors_.local.scale_gradient(own, 1.0 / sharding_.ranks);
}

void Reducer::touch(Sharded& tensor) {
  tensors_.reserve(tensor, Field::gradient);
  tensor.homes[Field::gradient].blank = false;
  tensor.gradient.scale = 1.0 / sharding_.ranks;
  changed(tensor);
}

void Reducer::share_summaries() {
  struct Found {
    RecordId tensor;
    cpu_adam::Summary summary;
  };
  complete();
  std::vector<Found> mine;
  channel_.attempt([&] {
    for (const RecordId id : changed_) {
      Found& found = mine.emplace_back(Found{id, {}});
      tensors_.for_each_own(tensors_[id], [&](Record& own) {
        static_cast<void>(core_.gradient_info(own));
        found.summary.merge(own.gradient.summary);
      });
      tensors_[id].gradient.summary = {};
    }
  });
  for (Message& message : channel_.exchange(Message().put_all(mine))) {
    for (const Found& found : message.take_all<std::vector<Found>>()) {
      if (changed_.contains(found.tensor)) {
        tensors_[found.tensor].gradient.summary.merge(found.summary);
      }
    }
  }
  changed_.clear();
}

std::vector<RecordId> Reducer::take_arrivals() {
  const std::set<RecordId> ids = std::exchange(arrivals_, {});
  return {ids.begin(), ids.end()};
}

void Reducer::clear(Sharded& tensor) {
  if (changed_.erase(tensor.id) > 0) complete();
  std::erase_if(pending_, [&](const Entry& entry) { return entry.tensor == tensor.id; });
  arrivals_.erase(tensor.id);
  sums_.erase(tensor.id);
  tensor.backlog = false;
  tensor.history = {};
  Fields::clear(tensor, Field::gradient);
  tensors_.for_each_local(tensor, Field::gradient,
                          [](Record& record) { Fields::clear(record, Field::gradient); });
}

}  // namespace tierflow
