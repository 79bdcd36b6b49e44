#include "checkpoint/saver.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "base/checksum.h"
#include "base/text.h"
#include "checkpoint/new_files.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

using Bytes = std::span<std::byte>;

/// One save. It reads ranges of homes ahead, in the order in which they lie in the files.
class Job {
 public:
  Job(Context& context, Pipeline& pipeline, FileSystem& files, const std::filesystem::path& path,
      std::vector<FilePlan> plan, Bytes memory)
      : context_(context),
        pipeline_(pipeline),
        plan_(std::move(plan)),
        folder_(files, path),
        files_(files, memory.last(memory.size() / 2)),
        reads_(memory.first(memory.size() / 2), kTransferBlocks / 2) {}

  void hold_records(const Monitor::Lock& lock) {
    for (const FilePlan& file : plan_) {
      for (const Origin& origin : file) {
        if (origin.ends_record) pipeline_.hold(lock, *origin.record);
      }
    }
  }

  void run() {
    folder_.remove_leftovers();
    // All files are made first, so that a full disk shows before any update has waited.
    for (std::size_t i = 0; i < plan_.size(); ++i) files_.create(folder_.data_path(i), plan_[i]);
    for (std::size_t i = 0; i < plan_.size(); ++i) write_file(i, files_.listed[i]);
    folder_.commit(format::make_manifest(files_.listed));
  }

 private:
  /// A range of a tensor's elements, whose reads have started.
  struct Part {
    const Origin* origin;
    std::size_t end_element;
    std::array<Bytes, 2> values;
    std::array<bool, 2> in_ring;
  };

  void write_file(std::size_t index, format::File& listed) {
    FileWriter writer = files_.start(index);
    const auto keep_parts = [&](std::size_t most) {
      while (parts_.size() > most) write_oldest(writer, listed);
    };
    for (const Origin& origin : plan_[index]) {
      if (origin.record != nullptr) wait_for_update(origin);
      if (origin.homes.empty() || origin.tensor.size_bytes == 0) {
        keep_parts(0);
        listed.checksums[origin.tensor.key] = write_plain(writer, origin);
        continue;
      }
      for (std::size_t first = 0; first < origin.record->demand.elements;) {
        while (parts_.size() == reads_.blocks() || taken_ + origin.homes.size() > reads_.blocks()) {
          write_oldest(writer, listed);
        }
        first = parts_.emplace_back(start_part(origin, first)).end_element;
      }
    }
    keep_parts(0);
    files_.finish(index, writer);
  }

  void wait_for_update(const Origin& origin) {
    Monitor::Lock lock = context_.monitor.lock();
    context_.monitor.changed.wait(lock, [&] {
      return context_.monitor.failed(lock) || pipeline_.may_read_held(lock, *origin.record);
    });
    context_.monitor.throw_if_failed(lock);
    lock.unlock();
    for (const Hazards& hazards : origin.hazards) {
      hazards.settle(*context_.device, Access::read, Wait::save_after_device);
    }
  }

  Part start_part(const Origin& origin, std::size_t first) {
    std::size_t count = origin.record->demand.elements - first;
    for (const Home* home : origin.homes) {
      const std::size_t each = origin.record->bytes_each(home->field);
      const bool in_memory = first * each < home->memory_bytes();
      const std::size_t end_byte = in_memory ? home->memory_bytes() : home->size_bytes;
      count = std::min({count, reads_.block_bytes() / each, end_byte / each - first});
    }
    Part part{&origin, first + count, {}, {}};
    for (std::size_t i = 0; i < origin.homes.size(); ++i) {
      const Home& home = *origin.homes[i];
      const std::size_t each = origin.record->bytes_each(home.field);
      const std::size_t size_bytes = count * each;
      part.in_ring[i] = home.memory.on_device() || first * each >= home.memory_bytes();
      part.values[i] = part.in_ring[i] ? fetch(home, first * each, size_bytes)
                                       : home.memory.bytes().subspan(first * each, size_bytes);
    }
    return part;
  }

  Bytes fetch(const Home& home, std::size_t first_byte, std::size_t size_bytes) {
    const Bytes block = reads_.take();
    ++taken_;
    Device& device = *context_.device;
    if (home.memory.on_device()) {
      device.download(block, home.memory.bytes().subspan(first_byte, size_bytes));
      block_on(device, device.record(device.download_stream()), Wait::save_after_download);
      context_.ledger.moved(Route::download, home.field, size_bytes);
      return block.first(size_bytes);
    }
    // An fp16 weight that goes with its remainder fills half a block, and may start within a page.
    const std::size_t lead_bytes = first_byte % kPageBytes;
    const Bytes pages = block.first(round_up(lead_bytes + size_bytes, kPageBytes));
    reads_.start(pages, [&](Ring::Done done) {
      context_.disk->submit(home.transfer(nvme::Direction::read, first_byte - lead_bytes, pages),
                            std::move(done));
    });
    return block.subspan(lead_bytes, size_bytes);
  }

  void write_oldest(FileWriter& writer, format::File& listed) {
    const Part part = parts_.front();
    const Origin& origin = *part.origin;
    parts_.pop_front();
    for (std::size_t i = 0; i < origin.homes.size(); ++i) {
      if (part.in_ring[i]) reads_.await(part.values[i]);
      taken_ -= part.in_ring[i] ? 1 : 0;
      context_.device->note_host_access(part.values[i], Access::read);
    }

    if (const Field field = origin.homes[0]->field; origin.record->is_narrowed(field)) {
      write_widened(writer, *origin.record, field, part.values[0]);
    } else if (origin.homes.size() == 1) {
      checksum_.add(part.values[0]);
      writer.append(part.values[0]);
    } else if (origin.edits != nullptr) {
      const Bytes weight = part.values[0];
      std::vector<std::byte> remainder(part.values[1].begin(), part.values[1].end());
      origin.edits->reset_marked(part.end_element - weight.size() / 2, weight, remainder);
      write_master(writer, origin.record->dtype, weight, remainder);
    } else {
      write_master(writer, origin.record->dtype, part.values[0], part.values[1]);
    }
    release(origin, part.end_element);
    if (part.end_element < origin.record->demand.elements) return;
    listed.checksums[origin.tensor.key] = std::exchange(checksum_, {}).value();
  }

  void write_widened(FileWriter& writer, const Record& record, Field moment, Bytes stored) {
    std::array<float, cpu_adam::kBlockElements> wide{};
    while (!stored.empty()) {
      const std::size_t count = std::min(wide.size(), stored.size() / record.bytes_each(moment));
      const Bytes values = std::as_writable_bytes(std::span(wide).first(count));
      record.widen(moment, stored.first(count * record.bytes_each(moment)), values);
      checksum_.add(values);
      writer.append(values);
      stored = stored.subspan(count * record.bytes_each(moment));
    }
  }

  void write_master(FileWriter& writer, DType type, Bytes weight, Bytes remainder) {
    const std::size_t ratio = remainder.size() / weight.size();
    for (std::size_t done = 0; done < weight.size();) {
      const Bytes room = writer.room();
      const std::size_t size_bytes = std::min(weight.size() - done, room.size() / 2);
      const Bytes master = room.first(2 * size_bytes);
      cpu_adam::join_master(type, weight.subspan(done, size_bytes),
                            remainder.subspan(done * ratio, size_bytes * ratio), master);
      checksum_.add(master);
      writer.advance(master.size());
      done += size_bytes;
    }
  }

  /// The caller's bytes, or zeros.
  std::uint64_t write_plain(FileWriter& writer, const Origin& origin) {
    Checksum checksum;
    checksum.add(origin.bytes);
    writer.append(origin.bytes);
    for (std::uint64_t rest = origin.tensor.size_bytes - origin.bytes.size(); rest > 0;) {
      const Bytes room = writer.room();
      const Bytes zeros = room.first(std::min(rest, room.size()));
      std::ranges::fill(zeros, std::byte{});
      checksum.add(zeros);
      writer.advance(zeros.size());
      rest -= zeros.size();
    }
    if (origin.record != nullptr) release(origin, origin.record->demand.elements);
    return checksum.value();
  }

  void release(const Origin& origin, std::size_t end_element) {
    if (origin.ends_record) pipeline_.release(context_.monitor.lock(), *origin.record, end_element);
  }

  Context& context_;
  Pipeline& pipeline_;
  std::vector<FilePlan> plan_;
  CheckpointFolder folder_;
  NewFiles files_;
  Ring reads_;
  std::deque<Part> parts_;
  std::size_t taken_ = 0;  ///< The blocks of `reads_` that those hold.
  Checksum checksum_;
};

}  // namespace

Saving Saver::start(const std::filesystem::path& path, std::vector<FilePlan> plan, Bytes memory) {
  auto job = std::make_unique<Job>(context_, pipeline_, files_, path, std::move(plan), memory);
  job->hold_records(context_.monitor.lock());
  std::promise<void> ended;
  last_ = ended.get_future();
  thread_ = std::jthread([this, path, job = std::move(job), ended = std::move(ended)]() mutable {
    const FileSizeSignalBlock blocked;
    std::exception_ptr error;
    try {
      job->run();
    } catch (const DeviceError&) {
      error = std::current_exception();
      context_.monitor.fail(context_.monitor.lock(), error);
    } catch (const std::exception& cause) {
      error = std::make_exception_ptr(
          CheckpointError(concat("the save to ", path.string(), " failed: ", cause.what())));
    }
    job.reset();
    pipeline_.release_all(context_.monitor.lock());
    error ? ended.set_exception(error) : ended.set_value();
  });
  return last_;
}

void Saver::wait() {
  if (thread_.joinable()) thread_.join();
}

}  // namespace tierflow
