#pragma once

#include <span>

#include "store/record.h"

namespace tierflow {

/// Notes an update in the record, whose state is no longer blank afterwards.
inline void count_update(Record& record, const Hyperparameters& hyper) {
  ++record.step_count;
  record.gradient.applied = true;
  if (record.has(Field::remainder)) record.homes[Field::remainder].blank = false;
  for (const Field moment : moment_fields(moment_count(hyper))) record.homes[moment].blank = false;
}

/// One update of one record, as a value. Take it before `count_update`: it keeps what the update
/// needs to know, so the record's notes may change while it is queued.
struct UpdateJob {
  UpdateJob(Record& target, const Hyperparameters& hyper) : record(&target) {
    uses[Field::gradient] = true;
    uses[Field::remainder] = target.has(Field::remainder);
    for (const Field moment : moment_fields(moment_count(hyper))) uses[moment] = true;
    for (const Field field : kFields) blank[field] = uses[field] && target.homes[field].blank;

    arguments.hyper = hyper;
    arguments.moment_type = target.moment_type;
    arguments.steps_taken = target.step_count;
    arguments.step = target.step_count + 1;
    if (!rule_info(hyper).counts_steps) arguments.step = blank[Field::moment1] ? 1 : 2;
    arguments.gradient_scale = static_cast<float>(target.gradient.scale);
    arguments.weight_type = target.dtype;
    arguments.gradient_type = target.gradient_dtype;
  }

  /// `fields` start at the record's element `first`.
  [[nodiscard]] cpu_adam::Update with(const PerField<std::span<std::byte>>& fields,
                                      std::size_t first = 0) const {
    cpu_adam::Update update = arguments;
    update.first_element = record->first_element + first;
    update.weight = fields[Field::weight];
    update.gradient = fields[Field::gradient];
    update.remainder = fields[Field::remainder];
    update.moment1 = fields[Field::moment1];
    update.moment2 = fields[Field::moment2];
    return update;
  }

  Record* record;
  cpu_adam::Update arguments;  ///< Without the spans.
  PerField<bool> uses{{true}};
  PerField<bool> blank;  ///< To be filled in before the update.
};

}  // namespace tierflow
