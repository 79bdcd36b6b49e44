#include "optim/gradients.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "base/text.h"

namespace tierflow {
namespace {

using cpu_adam::Summary;
using Known = GradientState::Known;

static_assert(sizeof(Summary) <= kSummaryBytes);

Summary* device_summary(const Record& record) {
  return reinterpret_cast<Summary*>(record.gradient.device_summary.bytes().data());
}

}  // namespace

bool wants_carry(const Record& record) {
  return record.gradient.terms >= kPlainTerms && record.bytes_each(Field::carry) > 0;
}

GradientInfo info_of(const GradientState& state) {
  const double factor = std::abs(state.scale);
  // In fp32, as the kernels apply it.
  const float largest = state.summary.max_magnitude() * static_cast<float>(factor);
  return {std::sqrt(state.summary.sum_of_squares()) * factor, largest, std::isfinite(largest)};
}

void Gradients::detach() {
  for (Record& record : store_.records()) record.gradient.device_summary = {};
  buffers_.resize({}, {});
}

void Gradients::attach(const Plan& plan) {
  buffers_.resize(plan.gradient_pool, plan.write_pool);
  for (Record& record : store_.records()) {
    if (!record.has(Field::gradient)) continue;
    record.gradient.device_summary = Block(context_, Block::Kind::device, sizeof(Summary));
  }
}

void Gradients::accumulate(Record& record, DType dtype, std::span<const std::byte> values,
                           Stream stream) {
  if (values.empty()) return;
  Device& device = *context_.device;
  GradientState& state = record.gradient;
  Home& total = record.homes[Field::gradient];
  Home& carry = record.homes[Field::carry];
  const bool carries = wants_carry(record) && record.has(Field::carry);
  const std::size_t each = element_bytes(record.gradient_dtype);

  if (wants_carry(record) && !carries) {
    context_.ledger.note_once(
        concat("a sum of more than ", kPlainTerms,
               " bf16 gradients is rounded after each, as in PyTorch: "
               "to keep it exact, raise host_memory by the size of the gradients, or pass nvme="));
  }

  const std::vector<GradientBuffers::Part> parts = buffers_.cut(record, carries);
  wait_for(device, stream, state.accumulated, Wait::accumulate_after_accumulate);
  device.zero(stream, state.device_summary.bytes());
  for (const auto& [first_byte, size_bytes] : parts) {
    cpu_adam::Accumulation piece{record.gradient_dtype, dtype};
    const GradientBuffers::Buffer sum =
        buffers_.open(record, total, first_byte, size_bytes, stream);
    piece.total = sum.memory;
    piece.incoming = values.subspan(first_byte / each * element_bytes(dtype),
                                    size_bytes / each * element_bytes(dtype));
    piece.add = !total.blank;
    piece.total_scale = static_cast<float>(state.scale);
    std::optional<GradientBuffers::Buffer> rest;
    if (carries) {
      rest = buffers_.open(record, carry, first_byte, size_bytes, stream);
      piece.remainder = rest->memory;
      if (carry.blank) device.zero(stream, piece.remainder);
    }
    device.accumulate(stream, piece, device_summary(record));
    state.accumulated = device.record(stream);
    buffers_.close(sum, holding_);
    if (rest) buffers_.close(*rest, holding_);
  }
  total.blank = false;
  carry.blank = !carries;
  state.scale = 1;
  state.summary_is = Known::on_device;
  ++state.terms;
  state.applied = false;
}

GradientInfo Gradients::info(Record& record) {
  GradientState& state = record.gradient;
  if (state.summary_is == Known::on_device) fetch_summaries();
  if (state.summary_is == Known::nowhere) summarize_on_host(record);
  return info_of(state);
}

void Gradients::fetch_summaries() {
  Device& device = *context_.device;
  std::vector<Record*> waiting;
  for (Record& record : store_.records()) {
    if (record.gradient.summary_is == Known::on_device) waiting.push_back(&record);
  }
  for (std::span<Record*> rest = waiting; !rest.empty();) {
    const std::span<std::byte> buffer = store_.io().spare(0);
    const std::span<Record*> batch =
        rest.first(std::min(rest.size(), buffer.size() / kSummaryBytes));
    rest = rest.subspan(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const GradientState& state = batch[i]->gradient;
      wait_for(device, device.download_stream(), state.accumulated, Wait::summary_after_accumulate);
      device.download(buffer.subspan(i * kSummaryBytes), state.device_summary.bytes());
    }
    block_on(device, device.record(device.download_stream()), Wait::host_summary_after_copy);
    device.note_host_access(buffer, Access::read);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      GradientState& state = batch[i]->gradient;
      std::memcpy(&state.summary, &buffer[i * kSummaryBytes], sizeof(Summary));
      state.summary_is = Known::on_host;
    }
  }
}

void Gradients::summarize_on_host(Record& record) {
  HomeIo& io = store_.io();
  const std::size_t each = element_bytes(record.gradient_dtype);
  Summary summary;
  io.for_chunks(0, record.demand.elements, [&](std::size_t first, std::size_t count) {
    const std::span<std::byte> values = io.spare(0).first(count * each);
    io.load(record.homes[Field::gradient], first * each, values);
    summary.merge(context_.workers.summarize(record.gradient_dtype, values));
  });
  record.gradient.summary = summary;
  record.gradient.summary_is = Known::on_host;
}

}  // namespace tierflow
