#pragma once

// Each addition rounds a bf16 sum, and the errors grow with the number of terms: to 5% at 256. So
// after `kPlainTerms` of them, a gradient keeps what the rounding drops in a second field, its
// carry. The two are an fp32 sum, split as a master is. The gradient itself is always that sum,
// rounded once, so nothing but the next addition needs the carry.

#include <cstddef>
#include <span>

#include "optim/gradient_buffers.h"
#include "store/store.h"
#include "tierflow/runtime.h"

namespace tierflow {

/// Whether the next term is added with a carry, if the record has room for one.
bool wants_carry(const Record& record);

/// For a summary that is on the host.
GradientInfo info_of(const GradientState& state);

/// Sums gradients on the device and sends them home. Belongs to the current caller, who has waited
/// for the record's update.
class Gradients {
 public:
  Gradients(Context& context, Store& store) : context_(context), store_(store), buffers_(context) {}

  /// While set, what `accumulate` has added up stays on the device, as far as there is room.
  void hold(bool more_follow) { holding_ = more_follow; }
  /// Starts to send home what is held. Until then, the home of such a gradient is stale.
  void send_held() { buffers_.send_held(); }
  /// Sends what is held, and waits until every gradient that is bound for the disk is there.
  void flush() { buffers_.flush(); }
  /// Frees the slots and summaries. Flush and drain first.
  void detach();
  void attach(const Plan& plan);

  void accumulate(Record& record, DType dtype, std::span<const std::byte> values, Stream stream);
  /// Blocks if the summary is on the device.
  [[nodiscard]] GradientInfo info(Record& record);
  /// Brings every summary that is on the device to the host, with one wait for many.
  void fetch_summaries();

 private:
  void summarize_on_host(Record& record);

  Context& context_;
  Store& store_;
  GradientBuffers buffers_;
  bool holding_ = false;
};

}  // namespace tierflow
