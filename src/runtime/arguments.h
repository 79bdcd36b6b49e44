#pragma once

// What callers pass to a runtime. Each function throws `UsageError` for what makes no sense.

#include <span>
#include <vector>

#include "runtime/backend.h"

namespace tierflow {

/// The fields that a `Reservation` asks for.
std::vector<Field> fields_for(int moments);

/// The wanted type, unless a tensor of that size cannot have it.
MomentType moment_type_for(std::size_t elements, MomentType wanted);
/// Gives a new record the tensor's types.
void set_types(Record& record, const TensorSpec& tensor);
Demand demand_of(const TensorSpec& tensor, std::span<const Field> fields = {});

/// `bytes` from element `first` on, in a field with `each` bytes to an element.
void check_range(const Record& record, std::size_t each, std::size_t first, std::size_t bytes,
                 bool whole = false);
/// Refuses a record that is only state.
Record& with_weight(Record& record);
void check_not_packed(const Record& record);
/// Refuses both.
Record& trainable(Record& record);
void check_slice(const Record& record, const Slice& slice);
void check_groups(Backend& backend, std::span<const Group> groups);

}  // namespace tierflow
