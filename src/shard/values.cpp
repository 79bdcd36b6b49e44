#include "shard/values.h"

#include <algorithm>

namespace tierflow {

void Values::read(const Source& source, Range elements, const Visit& visit) {
  const Sharded& tensor = tensors_[source.tensor];
  const std::size_t each = source.bytes_each(tensor);
  const Range stripes = tensor.stripes_of(elements);
  for (const HeldStripe& stripe : std::span(tensor.stripes).subspan(stripes.first, stripes.count)) {
    if (is_local(source)) {
      for (const Side side : kSides) {
        const Range held = stripe.of(side, sharding_.rank);
        for (Range rest = held.overlap(elements); rest.count > 0;) {
          const std::size_t count = std::min(rest.count, wire_.host_cell().size() / each);
          const Bytes values = wire_.host_cell().first(count * each);
          tensors_.local.read(*stripe.records[side], source.field, rest.first - held.first, values);
          visit(values);
          rest = {rest.first + count, rest.count - count};
        }
      }
      continue;
    }

    const std::size_t part_bytes = stripe.part_elements * each;
    const Bytes cells = wire_.bucket(Wire::Bucket::relay_out).first(sharding_.ranks * part_bytes);
    channel_.attempt([&] {
      const std::size_t own_bytes = stripe.of(Side::own, sharding_.rank).count * each;
      wire_.put(cells.subspan(sharding_.rank * part_bytes, own_bytes), source.field,
                [&](Bytes values) { read_own(source, stripe, values); });
    });
    wire_.finish(wire_.all_gather(cells, source.field), core_.context->device->upload_stream());
    if (!visit) continue;
    const Range wanted = stripe.range.overlap(elements);
    channel_.attempt([&] {
      wire_.get(cells.subspan((wanted.first - stripe.range.first) * each, wanted.count * each),
                source.field, visit);
    });
  }
}

void Values::write(const Source& source, std::size_t first, ConstBytes values, bool same) {
  Sharded& tensor = tensors_[source.tensor];
  const std::size_t each = source.bytes_each(tensor);
  const Range elements{first, values.size() / each};
  if (source.field != Field::weight && elements.count < tensor.demand.elements) {
    // So that all stripes are blank, or scaled, alike.
    channel_.attempt([&] {
      tensors_.for_each_own(tensor, [&](Record& own) {
        core_.fields.realize(core_.settled(own, Pipeline::Until::saved), source.field);
      });
    });
  }

  const Range stripes = tensor.stripes_of(elements);
  for (const HeldStripe& stripe : std::span(tensor.stripes).subspan(stripes.first, stripes.count)) {
    const auto part_of = [&](int rank) {
      const Range range = stripe.of(Side::own, rank).overlap(elements);
      return range.count == 0 ? ConstBytes()
                              : values.subspan((range.first - first) * each, range.count * each);
    };
    if (!same) {
      channel_.attempt([&] {
        for (int rank = 1; sharding_.rank == 0 && rank < sharding_.ranks; ++rank) {
          wire_.put(wire_.cell(Wire::Bucket::relay_out, rank).first(part_of(rank).size()),
                    source.field, [&](Bytes to) { std::ranges::copy(part_of(rank), to.begin()); });
        }
      });
      wire_.relay(stripe.part_elements * each, source.field);
    }
    const ConstBytes own = part_of(sharding_.rank);
    if (own.empty()) continue;
    const std::size_t own_first = stripe.of(Side::own, sharding_.rank).first;
    const auto store = [&](ConstBytes part) {
      write_own(source, stripe, std::max(first, own_first) - own_first, part);
    };
    channel_.attempt([&] {
      if (same || sharding_.rank == 0) return store(own);
      wire_.get(wire_.cell(Wire::Bucket::relay_in, 0).first(own.size()), source.field, store);
    });
  }

  tensor.homes[source.field].blank = false;
  if (source.field == Field::weight) publish(tensor, stripes);
}

void Values::read_own(const Source& source, const HeldStripe& stripe, Bytes values) {
  const RecordId own = *stripe.records[Side::own];
  if (!source.master) return tensors_.local.read(own, source.field, 0, values);
  tensors_.local.read_master(
      own, {reinterpret_cast<float*>(values.data()), values.size() / sizeof(float)});
}

void Values::write_own(const Source& source, const HeldStripe& stripe, std::size_t first,
                       ConstBytes values) {
  const RecordId own = *stripe.records[Side::own];
  if (!source.master) return tensors_.local.write(own, source.field, first, values);
  tensors_.local.write_master(
      own, first, {reinterpret_cast<const float*>(values.data()), values.size() / sizeof(float)});
}

void Values::publish(const Sharded& tensor, Range stripes) {
  if (tensor.state_only) return;
  channel_.attempt([&] { gatherer_.invalidate(tensor.id); });
  if (!sharding_.holds(Side::before, Field::weight)) return;
  const std::size_t each = tensor.weight_bytes_each();
  for (const HeldStripe& stripe : std::span(tensor.stripes).subspan(stripes.first, stripes.count)) {
    const Bytes cells =
        wire_.bucket(Wire::Bucket::relay_out).first(sharding_.ranks * stripe.part_elements * each);
    const auto bytes_of = [&](Side side) {
      const Range range = stripe.of(side, sharding_.rank);
      return cells.subspan((range.first - stripe.range.first) * each, range.count * each);
    };
    channel_.attempt([&] {
      if (const auto own = stripe.records[Side::own])
        tensors_.copy_weight(*own, bytes_of(Side::own));
    });
    wire_.finish(wire_.all_gather(cells, Field::weight), core_.context->device->upload_stream());
    channel_.attempt([&] {
      for (const Side side : {Side::before, Side::after}) {
        if (stripe.records[side]) write_copy(*stripe.records[side], bytes_of(side));
      }
    });
  }
}

void Values::write_copy(RecordId id, ConstBytes on_device) {
  std::size_t each = 0;
  const bool is_done = core_.call([&] {
    Record& record = core_.store.at(id);
    Home& home = record.homes[Field::weight];
    each = record.weight_bytes_each();
    if (!home.memory.on_device()) return false;
    core_.store.leave_file(record, false);
    // The device uses a copy on this stream alone.
    Device& device = *core_.context->device;
    device.copy_in(device.upload_stream(), home.memory.bytes(), on_device);
    const Event done = device.record(device.upload_stream());
    const Monitor::Lock lock = core_.context->monitor.lock();
    home.hazards.after_write(done);
    home.blank = false;
    return true;
  });
  if (is_done) return;
  std::size_t first = 0;
  wire_.get(on_device, Field::weight, [&](ConstBytes values) {
    tensors_.local.write(id, Field::weight, first, values);
    first += values.size() / each;
  });
}

}  // namespace tierflow
