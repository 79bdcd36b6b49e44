// A checkpoint holds whole tensors, whatever the number of ranks. So each tensor gets one rank as
// its writer, and all ranks send to all writers at once, a stripe at a time.

#include <algorithm>

#include "base/checksum.h"
#include "base/fair_shares.h"
#include "base/text.h"
#include "checkpoint/new_files.h"
#include "shard/shards.h"

namespace tierflow {
namespace {

class ShardSaver {
 public:
  ShardSaver(Shards& shards, std::vector<Origin> origins, std::vector<Origin> others)
      : shards_(shards), channel_(shards.channel), rank_(channel_.rank()), turns_(channel_.size()) {
    std::vector<std::vector<Origin>> shares(channel_.size());
    FairShares writers(channel_.size());
    for (Origin& origin : origins) {
      shares[writers.take(origin.tensor.size_bytes)].push_back(std::move(origin));
    }
    for (Origin& origin : others) shares[rank_].push_back(std::move(origin));
    for (int writer = 0; writer < channel_.size(); ++writer) {
      std::vector<FilePlan> files = cut_into_files(std::move(shares[writer]));
      for (const FilePlan& file : files) {
        for (const Origin& origin : file) add_turns(writer, origin);
      }
      std::erase_if(files, [](const FilePlan& file) { return file.empty(); });
      if (writer == rank_) plan_ = std::move(files);
    }
  }

  void run(const std::filesystem::path& path) {
    propose([&] {
      if (rank_ != 0) return;
      folder_.emplace(*shards_.core->files, path);
      folder_->remove_leftovers();
    });
    const std::filesystem::path first_path =
        channel_.exchange(Message(folder_ ? folder_->data_path(0) : ""))[0].bytes();
    propose([&] { create_files(first_path); });
    channel_.exchange();

    std::size_t rounds = 0;
    for (const std::vector<Turn>& turns : turns_) rounds = std::max(rounds, turns.size());
    for (std::size_t round = 0; round < rounds; ++round) {
      send(round);
      if (round < turns_[rank_].size()) propose([&] { receive(turns_[rank_][round]); });
    }
    std::string written;
    propose([&] {
      advance();
      written = format::make_manifest(files_->listed);
    });
    const std::vector<Message> manifests = channel_.exchange(Message(written));
    propose([&] {
      if (rank_ == 0) commit(first_path.parent_path(), manifests);
    });
    channel_.exchange();
  }

 private:
  /// One stripe on its way to a writer.
  struct Turn {
    Source source;
    const HeldStripe* stripe;
    std::size_t each;
  };

  void propose(const std::function<void()>& body) {
    channel_.propose([&] {
      try {
        body();
      } catch (const CheckpointError& cause) {
        throw CheckpointError(concat("the save failed: ", cause.what()));
      }
    });
  }

  void add_turns(int writer, const Origin& origin) {
    if (origin.record == nullptr) return;
    const Sharded& tensor = shards_.tensors[origin.record->id];
    const Source source{tensor.id, origin.homes.empty() ? Field::weight : origin.homes[0]->field,
                        origin.homes.size() == 2};
    for (const HeldStripe& stripe : tensor.stripes) {
      turns_[writer].push_back({source, &stripe, source.bytes_each(tensor)});
    }
  }

  void create_files(const std::filesystem::path& first_path) {
    Core& core = *shards_.core;
    const std::span<std::byte> memory = core.call([&] { return core.transfer_memory(); });
    files_.emplace(*core.files, memory.last(memory.size() / 2));
    const std::uint64_t generation = format::generation_of(first_path.filename().string());
    for (std::size_t i = 0; i < plan_.size(); ++i) {
      const std::string name = format::file_name(generation, i * channel_.size() + rank_);
      files_->create(first_path.parent_path() / name, plan_[i]);
    }
  }

  void send(std::size_t round) {
    std::size_t used_bytes = 0;
    Field field = Field::weight;
    for (int writer = 0; writer < channel_.size(); ++writer) {
      if (round >= turns_[writer].size()) continue;
      const Turn& turn = turns_[writer][round];
      used_bytes = std::max(used_bytes, turn.stripe->part_elements * turn.each);
      field = turn.source.field;
      const std::size_t size_bytes = turn.stripe->of(Side::own, rank_).count * turn.each;
      channel_.attempt([&] {
        shards_.wire.put(shards_.wire.cell(Wire::Bucket::relay_out, writer).first(size_bytes),
                         field, [&](std::span<std::byte> values) {
                           shards_.values.read_own(turn.source, *turn.stripe, values);
                         });
      });
    }
    shards_.wire.relay(used_bytes, field);
  }

  void receive(const Turn& turn) {
    advance();
    for (int owner = 0; owner < channel_.size(); ++owner) {
      const auto bucket = owner == rank_ ? Wire::Bucket::relay_out : Wire::Bucket::relay_in;
      const std::size_t size_bytes = turn.stripe->of(Side::own, owner).count * turn.each;
      shards_.wire.get(shards_.wire.cell(bucket, owner).first(size_bytes), turn.source.field,
                       [&](std::span<const std::byte> values) { append(values); });
    }
  }

  void append(std::span<const std::byte> values) {
    writer_->append(values);
    checksum_.add(values);
    done_bytes_ += values.size();
  }

  /// Writes on, until a tensor needs the next stripe or all are written.
  void advance() {
    for (; file_ < plan_.size(); ++file_) {
      if (!writer_) writer_.emplace(files_->start(file_));
      for (; origin_ < plan_[file_].size(); ++origin_) {
        const Origin& origin = plan_[file_][origin_];
        append(origin.bytes);
        if (done_bytes_ < origin.tensor.size_bytes) return;
        files_->listed[file_].checksums[origin.tensor.key] = std::exchange(checksum_, {}).value();
        done_bytes_ = 0;
      }
      files_->finish(file_, *writer_);
      writer_.reset();
      origin_ = 0;
    }
  }

  void commit(const std::filesystem::path& folder, std::span<const Message> manifests) {
    for (int rank = 1; rank < channel_.size(); ++rank) {
      for (format::File& file : format::parse_manifest(manifests[rank].bytes())) {
        std::error_code error;
        if (std::filesystem::file_size(folder / file.name, error) != file.size_bytes) {
          throw CheckpointError(concat("rank 0 does not see what rank ", rank, " wrote to ",
                                       folder.string(), "; save to a folder that all hosts share"));
        }
        files_->listed.push_back(std::move(file));
      }
    }
    folder_->commit(format::make_manifest(files_->listed));
  }

  Shards& shards_;
  Channel& channel_;
  int rank_;
  std::vector<std::vector<Turn>> turns_;  ///< For each writer.
  std::vector<FilePlan> plan_;            ///< This rank's files.
  std::optional<CheckpointFolder> folder_;
  std::optional<NewFiles> files_;

  std::size_t file_ = 0;
  std::size_t origin_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::optional<FileWriter> writer_;
  Checksum checksum_;
};

}  // namespace

Saving Shards::save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
                    std::vector<NamedBytes> others) {
  std::vector<Origin> origins;
  for (const NamedRecord& named : records) {
    add_record(tensors.at(named.record), named, origins);
  }
  std::string subject = "save a checkpoint";
  for (const Origin& origin : origins) {
    subject += concat('\n', origin.tensor.key, " in ", origin.tensor.info.dtype);
    if (origin.record != nullptr) subject += concat(" (record ", origin.record->id, ')');
  }
  meetings.call(subject);

  const auto common = static_cast<std::ptrdiff_t>(origins.size());
  channel.agree([&] {
    if (channel.rank() != 0) return;
    for (NamedBytes& named : others) origins.push_back(from_bytes(std::move(named)));
    check_keys(origins);
  });
  std::vector<Origin> own(std::make_move_iterator(origins.begin() + common),
                          std::make_move_iterator(origins.end()));
  origins.resize(common);
  const FileSizeSignalBlock blocked;
  ShardSaver(*this, std::move(origins), std::move(own)).run(folder);
  std::promise<void> saved;
  saved.set_value();
  return saved.get_future();
}

}  // namespace tierflow
