// functorch's headers include this library, which libtorch does not ship. These declarations are
// enough to parse them; nothing here is ever called.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  json();
  template <class T>
  explicit json(const T&);

  static json parse(const std::string&);
  std::string dump() const;
  template <class T>
  T get() const;
};

}  // namespace nlohmann
