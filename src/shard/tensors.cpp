#include "shard/tensors.h"

#include <algorithm>

#include "base/rounding.h"
#include "base/text.h"
#include "runtime/arguments.h"

namespace tierflow {

Range Sharded::stripes_of(Range elements) const {
  if (elements.count == 0) return {};
  const auto index_of = [&](std::size_t element) {
    const auto before = [&](const Stripe& stripe) { return stripe.range.end() <= element; };
    return static_cast<std::size_t>(std::partition_point(stripes.begin(), stripes.end(), before) -
                                    stripes.begin());
  };
  const std::size_t first = index_of(elements.first);
  return {first, index_of(elements.end() - 1) + 1 - first};
}

Sharded& Tensors::at(RecordId id) {
  if (id >= size()) {
    throw UsageError(concat("there is no record ", id, "; this runtime has ", size()));
  }
  if (tensors_[id].removed) throw UsageError(concat(tensors_[id].demand.name, " was released"));
  return tensors_[id];
}

std::vector<Demand> Tensors::demands() const {
  std::vector<Demand> wholes;
  wholes.reserve(size());
  for (const Sharded& tensor : tensors_) wholes.push_back(tensor.demand);
  return wholes;
}

void Tensors::add(std::span<const TensorSpec> specs) {
  std::vector<Sharded> added(specs.size());
  std::vector<TensorSpec> parts;
  std::vector<std::optional<RecordId>*> places;
  std::vector<std::size_t> firsts;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const TensorSpec& spec = specs[i];
    Sharded& tensor = added[i];
    tensor.id = static_cast<RecordId>(size() + i);
    set_types(tensor, spec);
    tensor.demand = demand_of(spec);
    for (const Field field : kFields) tensor.homes[field].field = field;
    tensor.homes[Field::weight].blank = spec.file.empty();
    for (const Stripe& stripe : sharding_.cut(spec.elements)) tensor.stripes.push_back({stripe});
    for (HeldStripe& stripe : tensor.stripes) {
      for (const Side side : kSides) {
        const Demand part = sharding_.demand(tensor.demand, stripe, side);
        if (part.elements == 0) continue;
        parts.push_back({spec.name, part.elements, spec.dtype, spec.gradient_dtype,
                         part.element_bytes[Field::remainder] > 0, tensor.moment_type,
                         spec.state_only});
        firsts.push_back(stripe.of(side, sharding_.rank).first);
        parts.back().packed = spec.packed;
        parts.back().file = spec.file;
        parts.back().file_offset_bytes =
            spec.file_offset_bytes + firsts.back() * tensor.weight_bytes_each();
        places.push_back(&stripe.records[side]);
      }
    }
  }
  // An empty one makes the core plan again, for what has been set aside, whatever this rank holds.
  if (parts.empty()) parts.push_back({"nothing"});
  const std::vector<RecordId> ids = local.add(parts);
  core_.call([&] {
    for (std::size_t i = 0; i < places.size(); ++i) {
      *places[i] = ids[i];
      core_.store.at(ids[i]).first_element = firsts[i];
    }
  });
  for (Sharded& tensor : added) tensors_.push_back(std::move(tensor));
}

void Tensors::keep_first(std::size_t count) {
  std::vector<RecordId> ids;
  for (std::size_t id = count; id < size(); ++id) ids.push_back(static_cast<RecordId>(id));
  free(ids);
  tensors_.resize(count);
}

std::vector<RecordId> Tensors::unused() const {
  std::vector<RecordId> ids;
  for (const Sharded& tensor : tensors_) {
    if (tensor.removed && !tensor.stripes.empty()) ids.push_back(tensor.id);
  }
  return ids;
}

void Tensors::free(std::span<const RecordId> ids) {
  std::vector<RecordId> records;
  for (const RecordId id : ids) {
    Sharded& tensor = tensors_[id];
    for_each_local(tensor, Field::weight, [&](Record& record) { records.push_back(record.id); });
    tensor.stripes.clear();
    tensor.demand.elements = 0;
  }
  if (!records.empty()) local.remove(records);
}

void Tensors::make_room(std::span<const Demand> wholes) {
  core_.call([&] {
    const std::vector<Demand> before = core_.store.demands();
    std::vector<Demand> wanted = before;
    for (const Sharded& tensor : tensors_) {
      for (const HeldStripe& stripe : tensor.stripes) {
        for (const Side side : kSides) {
          if (const std::optional<RecordId> id = stripe.records[side]) {
            wanted[*id].element_bytes =
                sharding_.demand(wholes[tensor.id], stripe, side).element_bytes;
          }
        }
      }
    }
    if (wanted != before) core_.change_plan(wanted, core_.plan_for(wanted, core_.budgets));
  });
}

void Tensors::settle(std::span<const Demand> wholes) {
  for (Sharded& tensor : tensors_) tensor.demand.element_bytes = wholes[tensor.id].element_bytes;
}

void Tensors::reserve(Sharded& tensor, Field field) {
  if (tensor.has(field)) return;
  std::vector<Demand> wholes = demands();
  wholes[tensor.id].element_bytes[field] = tensor.bytes_each(field);
  make_room(wholes);
  settle(wholes);
}

void Tensors::for_each_local(const Sharded& tensor, Field field,
                             const std::function<void(Record&)>& body) {
  core_.call([&] {
    for (const HeldStripe& stripe : tensor.stripes) {
      for (const Side side : kSides) {
        const std::optional<RecordId> id = stripe.records[side];
        if (id && sharding_.holds(side, field)) body(core_.store.at(*id));
      }
    }
  });
}

void Tensors::for_each_own(const Sharded& tensor, const std::function<void(Record&)>& body) {
  core_.call([&] {
    for (const HeldStripe& stripe : tensor.stripes) {
      if (const std::optional<RecordId> id = stripe.records[Side::own]) body(core_.store.at(*id));
    }
  });
}

void Tensors::copy_weight(RecordId record, std::span<std::byte> to) {
  Device& device = *core_.context->device;
  const Stream stream = device.upload_stream();
  const std::size_t each = core_.call([&] { return core_.store.at(record).weight_bytes_each(); });
  // Half of the local window, so that the next slice is on its way meanwhile.
  const std::size_t tile_bytes = local.tile_bytes();
  const std::size_t slice_bytes =
      tile_bytes == 0 ? to.size() : std::max(round_down(2 * tile_bytes, kPageBytes), kPageBytes);
  for (std::size_t done = 0; done < to.size(); done += slice_bytes) {
    const Slice slice{record, done / each, std::min(slice_bytes, to.size() - done) / each};
    const Lease lease = local.acquire_slices({&slice, 1}, stream);
    device.copy_in(stream, to.subspan(done), lease[0]);
  }
}

}  // namespace tierflow
