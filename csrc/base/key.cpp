#include "base/key.h"

#include <unistd.h>

#include "base/process.h"

// From OpenSSL 1.1 and later. Many machines that build against torch have libcrypto, which Python
// needs, but not its headers.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int OPENSSL_init_crypto(uint64_t options, const void* settings);
const void* EVP_sha256();
void* HMAC(const void* hash, const void* key, int key_size, const void* data, size_t size,
           void* result, unsigned* result_size);
int CRYPTO_memcmp(const void* one, const void* other, size_t size);
}
// NOLINTEND(readability-identifier-naming)

namespace dist_c10d {

Key Key::random() {
  std::string bytes(kBytes, '\0');
  check_system_call(getentropy(bytes.data(), bytes.size()) == 0, "getentropy");
  return Key(std::move(bytes));
}

std::string Key::hmac(std::string_view message) const {
  // OpenSSL would otherwise take itself down at exit, under a thread that is still joining.
  constexpr uint64_t kNoCleanupAtExit = 0x80000;
  [[maybe_unused]] static const int kStarted = OPENSSL_init_crypto(kNoCleanupAtExit, nullptr);
  std::string result(kBytes, '\0');
  if (HMAC(EVP_sha256(), bytes_.data(), static_cast<int>(bytes_.size()), message.data(),
           message.size(), result.data(), nullptr) == nullptr) {
    throw Unavailable("OpenSSL cannot compute HMAC-SHA256");
  }
  return result;
}

bool Key::are_equal(std::string_view one, std::string_view other) {
  return one.size() == other.size() && CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

}  // namespace dist_c10d
