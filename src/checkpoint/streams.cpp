#include "checkpoint/streams.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/checksum.h"

namespace tierflow {

Ring::~Ring() {
  for (const Outcome& transfer : transfers_) {
    if (transfer.valid()) transfer.wait();
  }
}

Ring::Bytes Ring::take() {
  const Bytes block = memory_.subspan(next_++ % blocks() * block_bytes_, block_bytes_);
  await(block);
  return block;
}

void Ring::start(Bytes part, const std::function<void(Done)>& submit) {
  const auto promise = std::make_shared<std::promise<std::exception_ptr>>();
  transfer_of(part) = promise->get_future();
  submit([promise](std::exception_ptr error) { promise->set_value(std::move(error)); });
}

void Ring::start(nvme::Engine& engine, nvme::Direction direction, const OpenFile& file,
                 std::uint64_t first_byte, Bytes pages) {
  const char* action = direction == nvme::Direction::read ? "read" : "write";
  start(pages, [&](Done done) {
    engine.submit({direction, file.descriptor(), first_byte, pages,
                   [&file, action, done = std::move(done)](std::error_code error) {
                     std::exception_ptr failure;
                     try {
                       if (error) throw_file_error(action, file.path(), error.value());
                     } catch (...) {
                       failure = std::current_exception();
                     }
                     done(std::move(failure));
                   }});
  });
}

void Ring::await(Bytes part) {
  Outcome& transfer = transfer_of(part);
  if (!transfer.valid()) return;
  if (const std::exception_ptr error = transfer.get()) std::rethrow_exception(error);
}

void Ring::await_all() {
  for (std::size_t i = 0; i < blocks(); ++i) take();
}

Ring::Outcome& Ring::transfer_of(Bytes part) {
  return transfers_[(part.data() - memory_.data()) / block_bytes_];
}

Ring::Bytes FileWriter::room() {
  if (block_.empty()) block_ = ring_.take();
  return block_.subspan(used_bytes_);
}

void FileWriter::advance(std::size_t size_bytes) {
  used_bytes_ += size_bytes;
  if (used_bytes_ == block_.size()) send();
}

void FileWriter::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const Ring::Bytes target = room();
    const std::size_t size_bytes = std::min(bytes.size(), target.size());
    std::memcpy(target.data(), bytes.data(), size_bytes);
    advance(size_bytes);
    bytes = bytes.subspan(size_bytes);
  }
}

void FileWriter::flush() {
  const Ring::Bytes tail =
      block_.subspan(round_down(used_bytes_, kPageBytes), used_bytes_ % kPageBytes);
  used_bytes_ -= tail.size();
  send();
  ring_.await_all();
  file_.write(sent_bytes_, tail);
}

void FileWriter::send() {
  Ring::Bytes pages = std::exchange(block_, {}).first(std::exchange(used_bytes_, 0));
  ring_.await_all();
  if (sent_bytes_ == 0 && !pages.empty()) {
    // This drops direct I/O where it needs more than a page's alignment.
    file_.write(0, pages.first(kPageBytes));
    sent_bytes_ = kPageBytes;
    pages = pages.subspan(kPageBytes);
  }
  if (pages.empty()) return;
  ring_.start(engine_, nvme::Direction::write, file_, sent_bytes_, pages);
  sent_bytes_ += pages.size();
}

void TensorReader::read_next(const Visit& visit) {
  const Tensor& tensor = *tensors_.at(next_visited_++);
  Checksum checksum;
  for (std::uint64_t done = 0; done < tensor.size_bytes; parts_.pop_front()) {
    read_ahead();
    const Ring::Bytes part = parts_.front();
    ring_.await(part);
    checksum.add(part);
    visit(part);
    done += part.size();
  }
  tensor.check(checksum.value());
}

void TensorReader::read_ahead() {
  while (parts_.size() < ring_.blocks() && next_started_ < tensors_.size()) {
    const Tensor& tensor = *tensors_[next_started_];
    if (started_bytes_ == tensor.size_bytes) {
      ++next_started_;
      started_bytes_ = 0;
      continue;
    }
    const std::uint64_t first = tensor.first_byte + started_bytes_;
    const std::uint64_t page = round_down(first, kPageBytes);
    const std::uint64_t end = tensor.first_byte + tensor.size_bytes;
    const Ring::Bytes block = ring_.take();
    // A direct read cannot end inside a page, as the file may.
    const std::uint64_t direct_end = std::min({page + block.size(), round_up(end, kPageBytes),
                                               round_down(tensor.file->size_bytes, kPageBytes)});
    const std::uint64_t part_end = direct_end > page ? std::min(end, direct_end) : end;
    const Ring::Bytes part = parts_.emplace_back(block.subspan(first - page, part_end - first));
    if (direct_end > page) {
      ring_.start(engine_, nvme::Direction::read, tensor.file->direct, page,
                  block.first(direct_end - page));
    } else {
      tensor.file->buffered.read(first, part);
    }
    started_bytes_ += part.size();
  }
}

}  // namespace tierflow
