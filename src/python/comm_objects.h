#pragma once

#include <nanobind/ndarray.h>

#include "base/check.h"
#include "python/without_gil.h"
#include "shunter/group.h"

// What the bindings of the exchange and of the all-reduce share. Tensors cross as addresses, which
// python/shunter/ep has checked, and whose memory it keeps alive.
namespace shunter::comm::python {

namespace nb = nanobind;
using Address = uintptr_t;

template <typename Value = void>
Value* at(Address address) {
  return reinterpret_cast<Value*>(address);
}

/// Both the constructor and the destructor may wait, so they run without the GIL. The caller holds it, and so
/// must whoever drops the last reference.
template <typename Object, typename... Arguments>
std::shared_ptr<Object> make_without_gil(const Arguments&... arguments) {
  const WithoutGil no_gil;
  return {new Object(arguments...), [](Object* object) {
            const WithoutGil while_it_ends;
            delete object;
          }};
}

struct BoundGroup {
  /// The group only borrows this callback, and calls it only from a constructor that was given this object.
  nb::callable all_gather;
  std::optional<int> gpu;
  std::shared_ptr<Group> group;
};

/// Holds an Exchange or an AllReduce for Python.
template <typename Object>
struct Closable {
  const char* name;
  std::optional<int> gpu;
  std::shared_ptr<Object> object;  // The GIL guards this pointer.

  [[nodiscard]] std::shared_ptr<Object> borrow() const {
    require(object != nullptr, "the ", name, " is closed");
    return object;
  }

  /// Calls a method without the GIL. Another thread may close the object meanwhile.
  template <auto Method, typename... Arguments>
  auto call(const Arguments&... arguments) const {
    const std::shared_ptr<Object> borrowed = borrow();
    const WithoutGil no_gil;
    return ((*borrowed).*Method)(arguments...);
  }

  /// Views rows in the object's own memory. The view keeps the object alive.
  [[nodiscard]] nb::ndarray<> rows_at(void* data, int64_t count) const {
    using Owner = std::shared_ptr<Object>;
    const nb::capsule owner(new Owner(borrow()),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
    constexpr nb::dlpack::dtype kBfloat16{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
    return {data,
            {static_cast<size_t>(count), static_cast<size_t>(object->options().hidden)},
            owner,
            {},
            object->options().float32 ? nb::dtype<float>() : kBfloat16,
            gpu ? nb::device::cuda::value : nb::device::cpu::value,
            gpu.value_or(0)};
  }
};

void bind_all_reduce(nb::module_& module);

}  // namespace shunter::comm::python
