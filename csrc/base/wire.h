// The encoding of what members tell each other, through the store and over their links:
// little-endian 64-bit integers, and strings and lists that start with their length.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dist_c10d/errors.h"

namespace dist_c10d {

static_assert(std::endian::native == std::endian::little);

class WireWriter {
 public:
  template <class... Fields>
  WireWriter& operator()(const Fields&... fields) {
    (put(fields), ...);
    return *this;
  }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
  void put(const T& field) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto value = static_cast<uint64_t>(field);
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      put(field.size());
      bytes_ += field;
    } else if constexpr (requires { field.begin(); }) {
      put(field.size());
      for (const auto& item : field) put(item);
    } else {
      T::fields(field, *this);
    }
  }

  std::string bytes_;
};

/// Throws `StoreError` on bytes that no `WireWriter` wrote.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : bytes_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (get(fields), ...);
  }
  void expect_end() const { require(bytes_.empty()); }

 private:
  static void require(bool condition) {
    if (!condition)
      throw StoreError("a malformed record; do all members run one dist_c10d version?");
  }

  std::string_view take(size_t count) {
    require(count <= bytes_.size());
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  uint64_t take_integer() {
    uint64_t value = 0;
    take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  template <class T>
  void get(T& field) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const uint64_t value = take_integer();
      field = static_cast<T>(value);
      require(static_cast<uint64_t>(field) == value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      field = take(take_integer());
    } else if constexpr (requires { field.begin(); }) {
      for (uint64_t left = take_integer(); left > 0; --left) get(field.emplace_back());
    } else {
      T::fields(field, *this);
    }
  }

  std::string_view bytes_;
};

/// A record is a struct with `static void fields(auto& self, auto& visit)`.
template <class Record>
std::string encode(const Record& record) {
  return WireWriter()(record).bytes();
}

template <class Record>
Record decode(std::string_view bytes) {
  Record record{};
  WireReader reader(bytes);
  reader(record);
  reader.expect_end();
  return record;
}

/// For bytes that anybody may have written.
template <class Record>
std::optional<Record> try_decode(std::string_view bytes) {
  try {
    return decode<Record>(bytes);
  } catch (const StoreError&) {
    return std::nullopt;
  }
}

}  // namespace dist_c10d
