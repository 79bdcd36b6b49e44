#include "runtime/arguments.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"

namespace tierflow {
namespace {

constexpr std::size_t kMostElements = std::size_t{1} << 48;

}  // namespace

MomentType moment_type_for(std::size_t elements, MomentType wanted) {
  const bool is_blocks = elements % kMomentBlockElements == 0;
  return wanted == MomentType::int8 && !is_blocks ? MomentType::bf16 : wanted;
}

std::vector<Field> fields_for(int moments) {
  if (moments < Reservation::kGradientOnly || moments > 2) {
    throw UsageError(concat("a record has 0 to 2 moments, not ", moments));
  }
  if (moments == Reservation::kGradientOnly) return {Field::gradient};
  std::vector fields{Field::gradient, Field::remainder};
  for (const Field moment : moment_fields(moments)) fields.push_back(moment);
  return fields;
}

void set_types(Record& record, const TensorSpec& tensor) {
  record.dtype = tensor.dtype;
  record.packed = tensor.packed;
  record.gradient_dtype = tensor.gradient_dtype;
  record.moment_type = moment_type_for(tensor.elements, tensor.moment_type);
  record.state_only = tensor.state_only;
}

Demand demand_of(const TensorSpec& tensor, std::span<const Field> fields) {
  if (tensor.elements > kMostElements) {
    throw UsageError(concat(tensor.name, " has more than ", kMostElements, " elements"));
  }
  Record typed;
  set_types(typed, tensor);
  Demand demand{tensor.name, tensor.elements};
  const auto ask_for = [&](Field field) { demand.element_bytes[field] = typed.bytes_each(field); };
  ask_for(Field::weight);
  if (tensor.with_remainder) ask_for(Field::remainder);
  for (const Field field : fields) ask_for(field);
  demand.in_file = !tensor.file.empty() && is_local_file(tensor.file);
  return demand;
}

void check_range(const Record& record, std::size_t each, std::size_t first, std::size_t bytes,
                 bool whole) {
  const std::size_t elements = record.demand.elements;
  if (each != 0 && bytes % each == 0 && first <= elements && bytes / each <= elements - first &&
      (!whole || bytes / each == elements)) {
    return;
  }
  throw UsageError(concat(bytes, " bytes from element ", first, " on do not match ",
                          record.demand.name, ", which has ", elements, " elements of ", each,
                          " bytes there"));
}

Record& with_weight(Record& record) {
  if (!record.state_only) return record;
  throw UsageError(concat(record.demand.name, " is only state, and has no weight or gradient"));
}

void check_not_packed(const Record& record) {
  if (!record.packed) return;
  throw UsageError(concat(record.demand.name, " is quantised or otherwise packed, so it cannot be ",
                          "trained; freeze it, and train adapters on top"));
}

Record& trainable(Record& record) {
  check_not_packed(record);
  return with_weight(record);
}

void check_slice(const Record& record, const Slice& slice) {
  const std::size_t each = record.weight_bytes_each();
  check_range(record, each, slice.first_element,
              std::min(slice.elements, 2 * kMostElements) * each);
}

void check_groups(Backend& backend, std::span<const Group> groups) {
  std::unordered_set<RecordId> seen;
  for (const Group& group : groups) {
    for (const RecordId id : group.records) {
      const Record& record = trainable(backend.at(id));
      if (seen.insert(id).second) continue;
      throw UsageError(concat(record.demand.name, " appears twice in one step"));
    }
  }
}

}  // namespace tierflow
