#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace dist_c10d {

/// With the control characters escaped, but for those in `kept`.
inline std::string printable(std::string_view text, std::string_view kept = {}) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto code = [&] { return static_cast<unsigned char>(text[i]); };
    // Terminals also obey U+0080 to U+009F, which take two bytes.
    const bool is_wide = code() == 0xc2 && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    i += is_wide;
    if (is_wide || ((code() < ' ' || code() == 0x7f) && kept.find(text[i]) == kept.npos)) {
      char escape[sizeof "\\u0000"];
      shown.append(escape, std::snprintf(escape, sizeof escape, "\\u%04x", code()));
    } else {
      shown += text[i];
    }
  }
  return shown;
}

}  // namespace dist_c10d
