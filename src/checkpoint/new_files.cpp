#include "checkpoint/new_files.h"

namespace tierflow {

void NewFiles::create(const std::filesystem::path& path, const FilePlan& plan) {
  std::vector<format::Tensor> tensors;
  for (const Origin& origin : plan) tensors.push_back(origin.tensor);
  const std::string& header = headers_.emplace_back(format::make_header(tensors));
  std::uint64_t size_bytes = header.size();
  for (const format::Tensor& tensor : tensors) size_bytes += tensor.size_bytes;
  listed.push_back({path.filename(), size_bytes, format::checksum_of(header)});
  open_.push_back(files_.create(path, size_bytes));
}

FileWriter NewFiles::start(std::size_t index) {
  FileWriter writer(writes_, *engine_, open_[index]);
  writer.append(std::as_bytes(std::span(headers_[index])));
  return writer;
}

void NewFiles::finish(std::size_t index, FileWriter& writer) {
  writer.flush();
  files_.finish(open_[index]);
}

FileSizeSignalBlock::FileSizeSignalBlock() {
  sigemptyset(&blocked_);
  sigaddset(&blocked_, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &blocked_, &before_);
}

FileSizeSignalBlock::~FileSizeSignalBlock() {
  const timespec at_once{};
  sigtimedwait(&blocked_, nullptr, &at_once);  // Takes the signal, if it is pending.
  pthread_sigmask(SIG_SETMASK, &before_, nullptr);
}

}  // namespace tierflow
