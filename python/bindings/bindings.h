#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "tierflow/ranks.h"

namespace tierflow::python {

namespace nb = nanobind;

/// An address and a size in bytes. The caller keeps the memory alive.
using Buffer = std::pair<std::uintptr_t, std::size_t>;

inline constexpr Runtime::Timeout kSignalPoll{50};

template <typename Element = std::byte>
std::span<Element> span_of(const Buffer& buffer) {
  return {std::bit_cast<Element*>(buffer.first), buffer.second / sizeof(Element)};
}

template <typename Key, typename Value, std::size_t Size>
nb::dict by_name(const EnumArray<Key, Value, Size>& array) {
  nb::dict dict;
  for (std::size_t i = 0; i < Size; ++i) {
    const nb::object key = nb::cast(name(static_cast<Key>(i)));
    if constexpr (std::is_arithmetic_v<Value>) {
      dict[key] = array.values[i];
    } else {
      dict[key] = by_name(array.values[i]);
    }
  }
  return dict;
}

/// It may hold a path, which need not be UTF-8.
inline nb::object printable(const std::string& text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

/// A `NamedBytes` whose bytes are still Python's.
struct NamedBuffer {
  std::string key;
  TensorInfo info;
  Buffer values;
};

void bind_values(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_measure(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_advise(nb::module_& module);

/// Forwards to a `Transport` of `_transport.py`.
std::shared_ptr<Ranks> make_ranks(nb::object transport);

nb::dict to_dict(const Stats& stats);

}  // namespace tierflow::python
