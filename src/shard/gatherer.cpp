#include "shard/gatherer.h"

#include <algorithm>

#include "base/rounding.h"
#include "base/text.h"

namespace tierflow {
namespace {

std::size_t padded_bytes(const Sharded& tensor, const Stripe& stripe, int ranks) {
  return ranks * stripe.part_elements * tensor.weight_bytes_each();
}

}  // namespace

Gatherer::Gatherer(Context& context, const Sharding& sharding, Channel& channel, Wire& wire,
                   Tensors& tensors)
    : context_(context),
      sharding_(sharding),
      channel_(channel),
      wire_(wire),
      tensors_(tensors),
      policy_(
          wholes_,
          [this](Whole& whole, std::size_t offset) {
            whole.memory = memory_.bytes().subspan(offset, whole.room_bytes);
          },
          [this](Whole& whole) { vacate(whole); }) {}

void Gatherer::resize(std::size_t window_bytes) {
  take_back();
  for (const Whole& whole : wholes_) {
    if (whole.leases > 0) check_unused(tensors_[whole.want.tensor], "plan again");
  }
  for (Whole& whole : wholes_) policy_.evict(whole);
  context_.device->drain();
  memory_ = {};
  policy_.resize(0);
  memory_ =
      Block(context_, sharding_.discrete ? Block::Kind::device : Block::Kind::host, window_bytes);
  policy_.resize(window_bytes);
}

void Gatherer::finish() {
  for (Whole& whole : wholes_) finish(whole, context_.device->upload_stream());
}

Grant Gatherer::acquire(std::span<const Slice> slices, Stream stream,
                        const std::function<void()>& meet) {
  take_back();
  std::vector<Whole*> wholes;
  for (const Slice& slice : slices) {
    wholes.push_back(&whole_for(slice));
    ++wholes.back()->leases;  // Now, so that the op's own weights do not evict each other.
  }
  if (!policy_.place_together(wholes)) refuse(wholes);

  for (Whole* whole : wholes) {
    policy_.order.used(whole->id);
    if (whole->started || whole->room_bytes == 0) continue;
    if (sharding_.stage < 3) {
      assemble(*whole);
    } else if (std::ranges::find(wants_, whole->want) == wants_.end()) {
      wants_.push_back(whole->want);
    }
  }
  if (sharding_.stage == 3) {
    for (Whole* whole : look_ahead(!wants_.empty())) {
      if (!policy_.place(*whole)) break;
      wants_.push_back(whole->want);
    }
    if (!wants_.empty()) meet();
  }

  Grant grant;
  for (std::size_t i = 0; i < wholes.size(); ++i) {
    Whole& whole = *wholes[i];
    finish(whole, stream);
    whole.hazards.wait_for_write(*context_.device, stream, Wait::use_after_gather);
    grant.pieces.push_back(whole.id);
    grant.weights.emplace_back();
    if (whole.room_bytes == 0) continue;
    const Sharded& tensor = tensors_[whole.want.tensor];
    const std::size_t each = tensor.weight_bytes_each();
    const std::size_t first = tensor.stripes[whole.want.first_stripe].range.first;
    grant.weights.back() =
        whole.memory.subspan((slices[i].first_element - first) * each, slices[i].elements * each);
  }
  return grant;
}

void Gatherer::release(std::span<const PieceId> pieces, const Event& done) {
  const std::lock_guard lock(returning_);
  for (const PieceId id : pieces) returned_.emplace_back(id, done);
}

void Gatherer::take_back() {
  const std::lock_guard lock(returning_);
  for (const auto& [id, done] : returned_) {
    wholes_[id].hazards.after_read(done);
    --wholes_[id].leases;
  }
  returned_.clear();
}

void Gatherer::serve(std::span<const Want> wants) {
  Device& device = *context_.device;
  const Stream upload = device.upload_stream();
  take_back();
  for (const Want& want : wants) {
    Whole& whole = intern(want);
    const Sharded& tensor = tensors_[want.tensor];
    const std::size_t each = tensor.weight_bytes_each();
    // What another rank asks for, this one is likely to need soon.
    channel_.attempt([&] {
      if (whole.memory.empty() && !tensor.removed) policy_.place(whole);
    });
    const bool keeps = !whole.memory.empty() && !whole.started;

    std::span<std::byte> rest = whole.memory;
    for (const HeldStripe& stripe :
         std::span(tensor.stripes).subspan(want.first_stripe, want.stripes)) {
      const std::span<std::byte> cells = (keeps ? rest : wire_.bucket(Wire::Bucket::relay_out))
                                             .first(padded_bytes(tensor, stripe, sharding_.ranks));
      channel_.attempt([&] {
        if (const std::optional<RecordId> own = stripe.records[Side::own]) {
          tensors_.copy_weight(*own,
                               cells.subspan(sharding_.rank * stripe.part_elements * each,
                                             stripe.of(Side::own, sharding_.rank).count * each));
        }
      });
      const Ranks::Ticket ticket = wire_.all_gather(cells, Field::weight);
      if (keeps) {
        whole.tickets.push_back(ticket);
        rest = rest.subspan(cells.size());
      } else {
        wire_.finish(ticket, upload);
      }
    }
    if (!keeps) continue;
    whole.started = true;
    channel_.attempt([&] { whole.hazards.after_write(device.record(upload)); });
  }
}

void Gatherer::assemble(Whole& whole) {
  const Sharded& tensor = tensors_[whole.want.tensor];
  std::span<std::byte> rest = whole.memory;
  for (const HeldStripe& stripe :
       std::span(tensor.stripes).subspan(whole.want.first_stripe, whole.want.stripes)) {
    for (const Side side : kSides) {
      const std::size_t size_bytes =
          stripe.of(side, sharding_.rank).count * tensor.weight_bytes_each();
      if (size_bytes > 0) tensors_.copy_weight(*stripe.records[side], rest.first(size_bytes));
      rest = rest.subspan(size_bytes);
    }
  }
  whole.started = true;
  whole.hazards.after_write(context_.device->record(context_.device->upload_stream()));
}

void Gatherer::finish(Whole& whole, Stream stream) {
  if (whole.tickets.empty()) return;
  for (const Ranks::Ticket ticket : std::exchange(whole.tickets, {})) wire_.finish(ticket, stream);
  Device& device = *context_.device;
  whole.hazards.wait_for_write(device, stream, Wait::use_after_gather);
  whole.hazards.after_write(device.record(stream));
}

bool Gatherer::is_in_use() {
  take_back();
  return std::ranges::any_of(wholes_, [](const Whole& whole) { return whole.leases > 0; });
}

void Gatherer::check_unused(const Sharded& tensor, const char* action) {
  take_back();
  for (auto entry = ids_.lower_bound({tensor.id});
       entry != ids_.end() && entry->first.tensor == tensor.id; ++entry) {
    if (wholes_[entry->second].leases == 0) continue;
    throw UsageError(concat("cannot ", action, " while ", tensor.demand.name,
                            " is in use; release its lease first"));
  }
}

void Gatherer::invalidate(RecordId tensor) {
  for (auto entry = ids_.lower_bound({tensor});
       entry != ids_.end() && entry->first.tensor == tensor; ++entry) {
    policy_.evict(wholes_[entry->second]);
  }
}

Gatherer::Whole& Gatherer::intern(const Want& want) {
  const auto [entry, is_new] = ids_.try_emplace(want, static_cast<PieceId>(wholes_.size()));
  if (!is_new) return wholes_[entry->second];
  Whole& whole = wholes_.emplace_back(Whole{{entry->second}, want});
  const Sharded& tensor = tensors_[want.tensor];
  for (std::size_t i = 0; i < want.stripes; ++i) {
    whole.room_bytes +=
        padded_bytes(tensor, tensor.stripes.at(want.first_stripe + i), sharding_.ranks);
  }
  whole.room_bytes = round_up(whole.room_bytes, kWindowAlignmentBytes);
  return whole;
}

Gatherer::Whole& Gatherer::whole_for(const Slice& slice) {
  const Sharded& tensor = tensors_[slice.record];
  // Ranks that take different experts from one tensor then still ask for the same.
  const bool takes_all =
      slice.elements > 0 && tensor.demand.bytes(Field::weight) <= window_bytes() / 2;
  const Range stripes = tensor.stripes_of(takes_all ? Range{0, tensor.demand.elements}
                                                    : Range{slice.first_element, slice.elements});
  return intern({tensor.id, static_cast<std::uint32_t>(stripes.first),
                 static_cast<std::uint32_t>(stripes.count)});
}

std::vector<Gatherer::Whole*> Gatherer::look_ahead(bool asks_anyway) {
  std::vector<Whole*> missing;
  std::size_t ready_bytes = 0;
  policy_.look_ahead(
      [&](const Whole& whole) {
        return whole.room_bytes > 0 && whole.leases == 0 && !tensors_[whole.want.tensor].removed;
      },
      [&](Whole& whole) {
        if (whole.memory.empty()) missing.push_back(&whole);
        if (missing.empty()) ready_bytes += whole.room_bytes;
      });
  // Each request is a meeting of all ranks, so it should be worth one.
  if (!asks_anyway && ready_bytes > window_bytes() / 4) missing.clear();
  return missing;
}

void Gatherer::vacate(Whole& whole) {
  Device& device = *context_.device;
  finish(whole, device.upload_stream());
  whole.hazards.wait_for_reads(device, device.upload_stream(), Wait::gather_after_use);
  device.note_discarded(device.upload_stream(), whole.memory);
  whole.memory = {};
  whole.started = false;
  whole.hazards = {};
}

void Gatherer::refuse(std::span<Whole* const> wholes) {
  std::size_t needed_bytes = 0;
  std::string names;
  for (Whole* whole : wholes) {
    --whole->leases;
    if (!whole->started) policy_.evict(*whole);
    needed_bytes += whole->room_bytes;
    if (names.size() > 200) continue;
    names += (names.empty() ? "" : ", ") + tensors_[whole->want.tensor].demand.name;
  }
  const std::string_view tier = name(sharding_.discrete ? Tier::device : Tier::host);
  throw CapacityError(concat(tier, " tier: one operation needs ", format_size(needed_bytes),
                             " of weights (", names, "), but the window that gathers them has ",
                             format_size(window_bytes()), "; raise ", tier,
                             "_memory on every rank"));
}

}  // namespace tierflow
