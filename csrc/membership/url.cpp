#include "membership/url.h"

#include <charconv>

#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

/// Decodes %XX. Any other percent sign stands for itself, as in a path that was pasted in.
std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2 && byte != 0) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

// Each of these returns what is wrong, or null.

const char* parse_query(std::string_view query, InitUrl& url) {
  for (const std::string_view item : split(query, '&')) {
    const auto parts = split(item, '=');
    // torch.distributed's other keys, such as use_libuv, mean nothing here.
    auto* field = parts[0] == "rank"         ? &url.rank
                  : parts[0] == "world_size" ? &url.world_size
                                             : nullptr;
    if (field == nullptr) continue;
    *field = parts.size() == 2 ? parse_integer(parts[1]) : std::nullopt;
    if (!*field) return "rank and world_size must be whole numbers";
  }
  return nullptr;
}

const char* parse_host_and_port(std::string_view text, InitUrl& url) {
  if (text.ends_with('/')) text.remove_suffix(1);
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) return "it has no port";
  const auto port = parse_integer(text.substr(colon + 1));
  if (!port || *port < 1 || *port > UINT16_MAX) return "the port must be from 1 to 65535";
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return "an IPv6 address goes in square brackets";
  }
  url.host = host;
  url.port = static_cast<int>(*port);
  return host.empty() ? "it has no host" : nullptr;
}

const char* parse_into(std::string_view text, InitUrl& url) {
  if (text.find('\0') != std::string_view::npos) return "it holds a null character";
  const size_t scheme_end = text.find("://");
  const std::string scheme = lowercase(text.substr(0, scheme_end));
  if (scheme_end == std::string_view::npos ||
      (scheme != "env" && scheme != "tcp" && scheme != "file")) {
    return "it must start with env://, tcp:// or file://";
  }
  std::string_view rest = text.substr(scheme_end + 3);
  if (const size_t mark = rest.find('?'); mark != std::string_view::npos) {
    if (const char* problem = parse_query(rest.substr(mark + 1), url)) return problem;
    rest = rest.substr(0, mark);
  }
  if (scheme == "tcp") {
    url.scheme = InitUrl::Scheme::Tcp;
    return parse_host_and_port(rest, url);
  }
  if (scheme == "file") {
    url.scheme = InitUrl::Scheme::File;
    url.path = percent_decode(rest.starts_with("localhost/") ? rest.substr(rest.find('/')) : rest);
    return rest.empty() ? "it has no path" : nullptr;
  }
  return rest.empty() ? nullptr : "env:// takes its address from MASTER_ADDR and MASTER_PORT";
}

}  // namespace

InitUrl InitUrl::parse(std::string_view text, const char* what) {
  InitUrl url;
  if (trim(text).empty()) return url;
  if (const char* problem = parse_into(trim(text), url)) {
    throw InvalidArgument("bad ", what, " ", quote(text), ": ", problem);
  }
  return url;
}

}  // namespace dist_c10d
