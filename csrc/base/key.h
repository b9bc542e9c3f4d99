#pragma once

#include "base/wire.h"

namespace dist_c10d {

/// A secret that proves itself by HMAC-SHA256, which OpenSSL's libcrypto computes. Each use names
/// its `purpose`, so that what was signed for one is worthless for another.
class Key {
 public:
  /// Of a signature, and of a key that is random or derived.
  static constexpr size_t kBytes = 32;

  /// One that everybody knows.
  Key() = default;
  explicit Key(std::string bytes) : bytes_(std::move(bytes)) {}
  static Key random();

  std::string sign(const std::string& purpose, const auto&... fields) const {
    return hmac(WireWriter()(purpose, fields...).bytes());
  }
  bool has_signed(std::string_view signature, const std::string& purpose,
                  const auto&... fields) const {
    return are_equal(signature, sign(purpose, fields...));
  }
  /// A key that tells nothing of this one.
  Key derive(const std::string& purpose, const auto&... fields) const {
    return Key(sign(purpose, fields...));
  }

  const std::string& reveal() const { return bytes_; }
  /// Takes as long wherever they differ.
  static bool are_equal(std::string_view one, std::string_view other);

 private:
  std::string hmac(std::string_view message) const;

  std::string bytes_;
};

}  // namespace dist_c10d
