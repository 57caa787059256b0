// A borrowed, strided view of a caller's tensor.
#pragma once

#include <cstdint>

namespace cola {

using Index = std::int64_t;

enum class Type { f32, f64, u8, i8, i16, i32, i64 };  // bool is u8

// visit(type, [&](auto zero) { using Element = decltype(zero); ... })
template <class Call>
inline auto visit(Type type, Call call) {
  switch (type) {
    case Type::f32:
      return call(float());
    case Type::f64:
      return call(double());
    case Type::u8:
      return call(std::uint8_t());
    case Type::i8:
      return call(std::int8_t());
    case Type::i16:
      return call(std::int16_t());
    case Type::i32:
      return call(std::int32_t());
    default:
      return call(std::int64_t());
  }
}

inline Index item_size(Type type) {
  return visit(type, [](auto zero) { return sizeof(zero); });
}

struct Array {
  static constexpr int kMaxRank = 5;

  bool given = false;  // false stands for None
  char* data = nullptr;
  Type type = Type::f32;
  int rank = 0;
  Index shape[kMaxRank] = {};
  Index stride[kMaxRank] = {};  // in bytes

  explicit operator bool() const { return given; }

  template <class Element>
  Element* at(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
    return reinterpret_cast<Element*>(data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }

  // One element of any type, converted.
  template <class Value>
  Value get(Index i = 0, Index j = 0, Index k = 0) const {
    return visit(type, [&](auto zero) { return static_cast<Value>(*at<decltype(zero)>(i, j, k)); });
  }

  // The view with a new first axis, along which it repeats.
  Array repeated(Index count) const {
    Array whole{given, data, type, rank + 1, {count}};
    for (int axis = 1; axis < kMaxRank; ++axis) {
      whole.shape[axis] = shape[axis - 1];
      whole.stride[axis] = stride[axis - 1];
    }
    return whole;
  }

  // The view without its first axis, as array[i] in Python.
  Array operator[](Index i) const {
    if (!given) return *this;
    Array part{true, data + i * stride[0], type, rank - 1};
    for (int axis = 1; axis < rank; ++axis) {
      part.shape[axis - 1] = shape[axis];
      part.stride[axis - 1] = stride[axis];
    }
    return part;
  }
};

// Copies `count` elements that lie `stride` bytes apart into a dense row, converting them.
template <class Real>
inline void read_row(const char* from, Type type, Index stride, Index count, Real* __restrict to) {
  visit(type, [&](auto zero) {
    using Element = decltype(zero);
    const Element* source = reinterpret_cast<const Element*>(from);
    const Index step = stride / Index(sizeof(Element));
    if (step == 1) {
      for (Index i = 0; i < count; ++i) to[i] = static_cast<Real>(source[i]);
    } else {
      for (Index i = 0; i < count; ++i) to[i] = static_cast<Real>(source[i * step]);
    }
  });
}

}  // namespace cola
