#include "runtime/workload.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/rounding.h"

namespace tierflow::testing {
namespace {

std::uint64_t mix(std::uint64_t seen, std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return seen * 31 + std::hash<std::string_view>()(text);
}

PerField<std::size_t> sizes_of(const TensorSpec& tensor, const Hyperparameters& hyper) {
  const std::size_t moments = moment_count(hyper);
  PerField<std::size_t> sizes{{element_bytes(tensor.dtype), element_bytes(tensor.gradient_dtype),
                               remainder_bytes(tensor.dtype), moments >= 1 ? 4U : 0U,
                               moments == 2 ? 4U : 0U}};
  for (std::size_t& size : sizes.values) size *= tensor.elements;
  return sizes;
}

std::shared_ptr<Core> sim_core(const Config& config, const SimFaults& faults, SimDevice*& seen) {
  auto device = std::make_unique<SimDevice>(config.sim, cpu_adam::supported_instruction_sets()[0]);
  device->set_faults(faults);
  seen = device.get();
  return std::make_shared<Core>(config, Parts{std::move(device)});
}

}  // namespace

Bytes make_values(DType type, std::size_t elements, std::uint64_t seed) {
  std::uint64_t free_bits = 0x807fffff807fffff;
  std::uint64_t exponents = 0x3f0000003f000000;
  if (type != DType::fp32) {
    free_bits = (type == DType::bf16 ? 0x807fULL : 0x83ffULL) * 0x0001000100010001;
    exponents = (type == DType::bf16 ? 0x3f00ULL : 0x3800ULL) * 0x0001000100010001;
  }
  Bytes bytes(round_up(elements * element_bytes(type), sizeof seed));
  for (std::byte *next = bytes.data(), *end = next + bytes.size(); next != end;
       next += sizeof seed) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    const std::uint64_t word = ((seed ^ seed >> 32) & free_bits) | exponents;
    std::memcpy(next, &word, sizeof word);
  }
  bytes.resize(elements * element_bytes(type));
  return bytes;
}

Bytes read_all(Runtime& runtime, RecordId id, Field field, std::size_t size_bytes) {
  Bytes bytes(size_bytes);
  if (size_bytes > 0) runtime.read(id, field, 0, bytes);
  return bytes;
}

std::uint64_t total(const PerField<std::uint64_t>& bytes) {
  return std::accumulate(bytes.values.begin(), bytes.values.end(), std::uint64_t{0});
}

Workload Workload::draw(std::uint64_t seed) {
  Workload work;
  std::mt19937_64& random = work.random;
  random.seed(seed);
  work.tensors.resize(3 + random() % 6);
  for (TensorSpec& tensor : work.tensors) {
    tensor.name = "tensor" + std::to_string(&tensor - work.tensors.data());
    tensor.elements = random() % (random() % 4 == 0 ? 40 : 5 * kChunk);
    tensor.dtype = static_cast<DType>(random() % 3);
    tensor.gradient_dtype = random() % 3 == 0 ? DType::fp32 : tensor.dtype;
  }
  work.hyper = {.rule = static_cast<Rule>(random() % 3),
                .lr = 0.01,
                .weight_decay = 0.1,
                .momentum = random() % 2 == 0 ? 0.9 : 0};
  work.steps = 4;
  work.micro_batches = 1 + static_cast<int>(random() % 3);
  work.recompute = random() % 2 == 0;
  work.irregular = random() % 4 != 0;
  work.pairs = random() % 2 == 0;
  work.clip = random() % 2 == 0;
  work.streams = 1 + static_cast<int>(random() % 2);
  work.stashes = random() % 2 == 0;
  for (TensorSpec& tensor : work.tensors) {
    tensor.moment_type = static_cast<MomentType>(random() % 3);
    if (tensor.moment_type == MomentType::int8 && random() % 4 != 0) {
      tensor.elements = round_down(tensor.elements, kMomentBlockElements);
    }
  }
  return work;
}

Workload Workload::uniform(std::size_t layers, std::size_t elements) {
  Workload work;
  for (std::size_t i = 0; i < layers; ++i) {
    work.tensors.push_back({"layer" + std::to_string(i), elements, DType::bf16, DType::bf16});
  }
  return work;
}

void Workload::set_up(Runtime& runtime) {
  std::vector<Reservation> reservations;
  for (const RecordId id : runtime.add(tensors)) {
    runtime.write(id, Field::weight, 0, make_values(tensors[id].dtype, tensors[id].elements, id));
    reservations.push_back({id, moment_count(hyper)});
  }
  runtime.reserve(reservations);
}

void Workload::use(Runtime& runtime, RecordId id) {
  if (before_use) before_use(runtime);
  std::vector<Slice> slices{{id, 0, tensors[id].elements}};
  if (chance(4)) {
    slices[0].first_element = slices[0].elements / 4 * (random() % 4);
    slices[0].elements /= 4;
  }
  if (pairs && id % 2 == 1) slices.push_back({id - 1, 0, tensors[id - 1].elements});
  const Lease lease = runtime.acquire_slices(slices, any_stream());
  for (std::size_t i = 0; i < slices.size(); ++i) seen = mix(seen, lease[i]);
}

Workload::Saved Workload::save(Runtime& runtime) {
  if (!stashes) return {};
  Bytes values = make_values(DType::fp32, random() % (3 * kChunk), seen);
  const std::optional<StashId> stash = runtime.stash(values, any_stream());
  if (stash) std::ranges::fill(values, std::byte{});
  return {std::move(values), stash};
}

void Workload::recall(Runtime& runtime, const Saved& saved) {
  Bytes values = saved.values;
  const Stream stream = any_stream();
  if (saved.stash) runtime.restore(*saved.stash, values, stream);
  seen = mix(seen, values);
}

void Workload::micro_batch(Runtime& runtime, std::vector<RecordId>& touched) {
  std::vector<RecordId> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  if (chance(3)) std::ranges::shuffle(order, random);
  if (chance(3)) order.pop_back();
  if (chance(2)) order.push_back(order.front());

  std::vector<Saved> saved;
  for (const RecordId id : order) {
    saved.push_back(save(runtime));
    use(runtime, id);
  }
  for (std::size_t end = order.size(); end > 0;) {
    const std::size_t begin = spare(end, 2);
    for (std::size_t i = begin; recompute && i < end; ++i) use(runtime, order[i]);
    for (; end > begin; --end) {
      const RecordId id = order[end - 1];
      if (chance(6)) recall(runtime, saved[random() % end]);
      if (!chance(6)) recall(runtime, saved.back());
      if (const auto stash = saved.back().stash) runtime.drop(*stash);
      saved.pop_back();
      use(runtime, id);
      runtime.accumulate(id, tensors[id].dtype,
                         make_values(tensors[id].dtype, tensors[id].elements, seen), any_stream());
      if (std::ranges::find(touched, id) == touched.end()) touched.push_back(id);
    }
  }
}

void Workload::meddle(Runtime& runtime) {
  const auto id = static_cast<RecordId>(random() % tensors.size());
  const TensorSpec& tensor = tensors[id];
  const std::size_t first = random() % (tensor.elements + 1);
  const std::size_t count = random() % (tensor.elements - first + 1);
  if (chance(3)) use(runtime, id);
  if (chance(4)) runtime.write(id, Field::weight, first, make_values(tensor.dtype, count, seen));
  if (chance(6)) {
    runtime.write(id, Field::gradient, first, make_values(tensor.gradient_dtype, count, seen));
  }
  if (chance(6) && moment_count(hyper) > 0) {
    runtime.write(id, Field::moment1, first, make_values(DType::fp32, count, seen));
  }
  if (chance(6)) runtime.scale_gradient(id, -0.5);
  if (chance(8)) runtime.clear(id, Field::gradient);
  if (chance(3)) {
    const Field field = kOpenFields[random() % kOpenFields.size()];
    seen = mix(seen, read_all(runtime, id, field, sizes_of(tensor, hyper)[field]));
  }
}

void Workload::train_step(Runtime& runtime) {
  Group group{hyper};
  for (int i = 0; i < micro_batches; ++i) {
    micro_batch(runtime, group.records);
    if (irregular) meddle(runtime);
  }
  if (clip) {
    double squares = 0;
    for (const RecordId id : group.records) squares += std::pow(runtime.gradient_info(id).norm, 2);
    seen = seen * 31 + std::bit_cast<std::uint64_t>(squares);
    for (const RecordId id : group.records) runtime.scale_gradient(id, 1 / std::sqrt(1 + squares));
  }
  if (before_step) before_step(runtime);
  const Stream stream = any_stream();
  if (updates_apart) {
    for (const RecordId id : group.records) runtime.update(std::array{Group{hyper, {id}}}, stream);
    runtime.end_step(stream);
  } else {
    runtime.step({&group, 1}, stream);
  }
  if (chance(5)) runtime.step({&group, 1}, any_stream());
  if (irregular) meddle(runtime);
  if (chance(5)) return;
  for (const RecordId id : group.records) runtime.clear(id, Field::gradient);
}

Bytes Workload::run(Runtime& runtime) {
  set_up(runtime);
  for (int i = 0; i < steps; ++i) train_step(runtime);
  const auto trace = std::as_bytes(std::span(&seen, 1));
  Bytes state(trace.begin(), trace.end());
  for (RecordId id = 0; id < tensors.size(); ++id) {
    for (const Field field : kOpenFields) {
      const Bytes bytes = read_all(runtime, id, field, sizes_of(tensors[id], hyper)[field]);
      state.insert(state.end(), bytes.begin(), bytes.end());
    }
  }
  runtime.synchronize();
  return state;
}

std::uint64_t Workload::whole_bytes() const {
  std::uint64_t bytes = 0;
  for (const TensorSpec& tensor : tensors) {
    for (const std::size_t size : sizes_of(tensor, hyper).values)
      bytes += round_up(size, kPageBytes);
  }
  return bytes;
}

std::uint64_t Workload::least_host_bytes(std::size_t chunk_elements) const {
  // Three scratch buffers of 4 bytes an element, three slots of at most 12, and those of a save.
  std::uint64_t bytes = chunk_elements * (48 + kTransferBlocks);
  for (const TensorSpec& tensor : tensors) {
    const PerField<std::size_t> sizes = sizes_of(tensor, hyper);
    bytes +=
        round_up(sizes[Field::weight], kPageBytes) + round_up(sizes[Field::gradient], kPageBytes);
  }
  return bytes;
}

std::uint64_t Workload::least_host_bytes_on_disk(bool discrete) const {
  std::uint64_t staged = 0;
  std::uint64_t largest = 0;
  for (const TensorSpec& tensor : tensors) {
    const PerField<std::size_t> sizes = sizes_of(tensor, hyper);
    staged = std::max(staged, total({sizes.values}) / std::max<std::size_t>(tensor.elements, 1));
    largest = std::max(largest, round_up(sizes[Field::weight], kPageBytes));
  }
  // Three scratch buffers, three staging slots, two for gradients, a save's, and the way to the
  // device.
  return kChunk * (12 + 3 * staged + 8 + kTransferBlocks) + (discrete ? 8 * kChunk : largest);
}

std::uint64_t Workload::least_device_bytes() const {
  std::uint64_t largest = 0;
  for (const TensorSpec& tensor : tensors) {
    largest =
        std::max(largest, round_up(sizes_of(tensor, hyper)[Field::weight], kWindowAlignmentBytes));
  }
  const std::uint64_t pools = (stashes ? 2 : 1) * (2 * kChunk * sizeof(float));
  return (pairs ? 2 : 1) * largest + pools + tensors.size() * kSummaryBytes;
}

SimRig::SimRig(const Config& config, const SimFaults& faults)
    : core(sim_core(config, faults, device)), runtime(core) {}

Config sim_config(std::uint64_t device_bytes, std::uint64_t seed) {
  return {.device = "sim",
          .device_memory_bytes = device_bytes,
          .chunk_elements = kChunk,
          .sim = {.seed = seed}};
}

Config cpu_config() { return {.device = "cpu", .chunk_elements = kChunk}; }

}  // namespace tierflow::testing
