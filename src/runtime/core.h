#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/saver.h"
#include "memory/heap_trimmer.h"
#include "optim/fields.h"
#include "optim/gradients.h"
#include "optim/pipeline.h"
#include "plan/device_budget.h"
#include "runtime/backend.h"
#include "runtime/settings.h"
#include "store/activations.h"

namespace tierflow {

/// One rank's records, and the parts that hold and move them. Unless it says otherwise, each member
/// is for the current caller: the one inside `call`.
class Core final : public Backend {
 public:
  explicit Core(const Config& config, Parts parts = {});
  ~Core() override;

  Core& local() override { return *this; }
  Record& at(RecordId id) override { return store.at(id); }
  std::size_t window_bytes() override { return cache.window_bytes(); }
  bool streams(const Record& record) override { return cache.streams(record); }
  void release(std::span<const PieceId> pieces, std::span<const std::span<const std::byte>> weights,
               Stream stream) noexcept override;
  std::vector<RecordId> add(std::span<const TensorSpec> specs) override;
  void remove(std::span<const RecordId> records) override;
  void expect(std::span<const TensorSpec> specs, std::span<const Field> wanted) override;
  void reserve(std::span<const Reservation> reservations) override;
  void retype_moments(std::span<const NewMomentType> changes) override;
  Grant acquire(std::span<const Slice> slices, Stream stream) override;
  void accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                  Stream stream) override;
  TurnPlan plan_turns(Turns turns) override;
  void begin_turn(std::size_t index, bool more_follow) override;
  GradientInfo gradient_info(Record& record) override;
  void scale_gradient(Record& record, double factor) override;
  void update(std::span<const Group> groups, Stream stream, bool ends_step) override;
  bool wait(std::span<Record* const> records, Runtime::Timeout timeout) override;
  bool synchronize(Runtime::Timeout timeout) override;
  void clear(Record& record, Field field) override;
  void read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) override;
  void write(Record& record, Field field, std::size_t first,
             std::span<const std::byte> bytes) override;
  void read_master(Record& record, std::size_t first, std::span<float> masters) override;
  void write_master(Record& record, std::size_t first, std::span<const float> masters) override;
  std::uint64_t remainder_checksum(Record& record) override;
  void restore_remainder(Record& record, std::span<const std::byte> bytes,
                         std::uint64_t checksum) override;
  Saving save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
              std::vector<NamedBytes> others) override;
  void load(const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
            const std::function<bool()>& cancelled) override;

  Review review(const DeviceUse& use);
  void rebalance();
  /// Plans `within` the budgets. One that follows the card is chosen here, near `wanted_bytes`.
  Plan plan_for(std::span<const Demand> demands, Budgets within,
                std::optional<std::uint64_t> wanted_bytes = std::nullopt);
  /// Gives the records `demands`, placed by `plan`. All or nothing.
  void change_plan(const std::vector<Demand>& demands, const Plan& plan);
  /// Throws what planning would, and otherwise takes the disk space that the plan needs.
  void expect(std::span<const Demand> demands, const Budgets& within);
  /// The record, once its queued update has reached `until`.
  Record& settled(Record& record, Pipeline::Until until);
  /// For `release`, in no turn. An error ends the runtime. Store the event before the lock ends,
  /// or it may replace a later one that another thread has recorded on the same stream.
  std::pair<Monitor::Lock, Event> end_of_use(std::span<const std::span<const std::byte>> weights,
                                             Stream stream) noexcept;
  /// Pinned, for saves and loads. Waits for the save that may be using it.
  std::span<std::byte> transfer_memory();
  [[nodiscard]] const TurnRoom& turn_room() const { return plan_.turns; }
  [[nodiscard]] Stats stats();

  const std::shared_ptr<FileSystem> files;
  const std::unique_ptr<Context> context;
  Budgets budgets;
  bool may_sum_on_device = true;  ///< False for shards, which several ranks add to.
  HeapTrimmer heap;
  Activations activations;
  Store store;
  Fields fields;
  Gradients gradients;
  WeightCache cache;
  Pipeline pipeline;

 private:
  void throw_if_ended() override { context->monitor.throw_if_failed(context->monitor.lock()); }
  void give_up() override {
    context->monitor.fail(context->monitor.lock(), std::current_exception());
  }
  static void check_not_leased(const Monitor::Lock& lock, const Record& record, const char* action);
  [[nodiscard]] bool any_leased();
  [[nodiscard]] DeviceBudget::Card card() const;
  void rearrange(const std::vector<Demand>& demands, const Plan& plan);
  /// Makes sure that a field can be written.
  void reserve(Record& record, Field field);
  /// Runs `change`, during which the device does not copy the weight.
  void change_weight(Record& record, bool keeps_values, const std::function<void()>& change);
  /// Where the weight starts from, if it has a file.
  FilePlace open_place(const TensorSpec& spec, const Demand& demand);
  /// Plans room for carries, unless that has been tried, or a lease is in the way.
  void prepare_long_sums();
  /// After `plan` could not be carried out. False if accumulation has no part in it.
  bool give_up_room_for_sums(const Plan& plan);
  /// Keeps the present plan if there is no room for another.
  void plan_for_sums();
  void flush_trace();

  std::map<std::filesystem::path, std::weak_ptr<const WeightFile>> weight_files_;
  Block transfer_memory_;
  Saver saver_;
  Plan plan_;
  bool sums_are_refused_ = false;  ///< The machine lacked what a plan for them counted on.
  std::size_t most_turns_ = 1;
  std::uint64_t step_of_turns_ = 0;
  std::uint64_t steps_ = 0;
  bool budget_is_given_;
  std::optional<DeviceBudget> device_budget_;  ///< Set while the budget follows the card.
  std::optional<std::uint64_t> wanted_bytes_;  ///< The budget for the next `rebalance`.
  bool accumulates_ = false;                   ///< A gradient has been added to another.
};

}  // namespace tierflow
