#pragma once

#include <cstddef>

// Visits the fields of a plain struct without naming them, so that a new field cannot be forgotten.
namespace shunter::front_link {

/// Initialises a field of any type. It appears only in expressions that are never evaluated.
struct AnyField {
  template <typename T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

/// An aggregate takes one initialiser for each field, and no more.
template <typename Record, typename... Fields>
consteval size_t count_fields() {
  if constexpr (requires { Record{Fields{}..., AnyField{}}; }) {
    return count_fields<Record, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

#define SHUNTER_VISIT(count, ...)    \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = record;    \
    visit(__VA_ARGS__);              \
  }

/// Calls `visit` once, with all fields. A structured binding of the wrong size does not compile.
template <typename Record>
void visit_fields(Record& record, auto&& visit) {
  constexpr size_t kCount = count_fields<Record>();
  static_assert(kCount >= 1 && kCount <= 32, "add a line below for a struct with this many fields");
  SHUNTER_VISIT(1, a)
  SHUNTER_VISIT(2, a, b)
  SHUNTER_VISIT(3, a, b, c)
  SHUNTER_VISIT(4, a, b, c, d)
  SHUNTER_VISIT(5, a, b, c, d, e)
  SHUNTER_VISIT(6, a, b, c, d, e, f)
  SHUNTER_VISIT(7, a, b, c, d, e, f, g)
  SHUNTER_VISIT(8, a, b, c, d, e, f, g, h)
  SHUNTER_VISIT(9, a, b, c, d, e, f, g, h, i)
  SHUNTER_VISIT(10, a, b, c, d, e, f, g, h, i, j)
  SHUNTER_VISIT(11, a, b, c, d, e, f, g, h, i, j, k)
  SHUNTER_VISIT(12, a, b, c, d, e, f, g, h, i, j, k, l)
  SHUNTER_VISIT(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  SHUNTER_VISIT(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  SHUNTER_VISIT(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  SHUNTER_VISIT(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  SHUNTER_VISIT(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  SHUNTER_VISIT(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  SHUNTER_VISIT(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  SHUNTER_VISIT(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  SHUNTER_VISIT(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  SHUNTER_VISIT(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  SHUNTER_VISIT(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  SHUNTER_VISIT(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
  SHUNTER_VISIT(25, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y)
  SHUNTER_VISIT(26, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z)
  SHUNTER_VISIT(27, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A)
  SHUNTER_VISIT(28, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B)
  SHUNTER_VISIT(29, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C)
  SHUNTER_VISIT(30, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D)
  SHUNTER_VISIT(31, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D,
                E)
  SHUNTER_VISIT(32, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D,
                E, F)
}

#undef SHUNTER_VISIT

}  // namespace shunter::front_link
