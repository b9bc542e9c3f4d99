// An `init_method` is refused, or names a place that the system can be asked for.
#include "base/text.h"
#include "fuzzer.h"
#include "membership/url.h"

namespace dist_c10d::fuzz {
namespace {

using enum InitUrl::Scheme;

std::string spell(const InitUrl& url) {
  std::string text = url.scheme == Env ? "env://" : url.scheme == Tcp ? "tcp://" : "file://";
  if (url.scheme == Tcp) text += '[' + url.host + "]:" + std::to_string(url.port);
  for (const char c : url.path) text += '%' + hex(static_cast<uint8_t>(c)).substr(14);
  text += '?';
  if (url.rank) text += "&rank=" + std::to_string(*url.rank);
  if (url.world_size) text += "&world_size=" + std::to_string(*url.world_size);
  return text;
}

auto parts(const InitUrl& url) {
  return std::tuple(url.scheme, url.host, url.port, url.path, url.rank, url.world_size);
}

}  // namespace

void check(std::string_view input) {
  InitUrl url;
  try {
    url = InitUrl::parse(input);
  } catch (const InvalidArgument&) {
    return;
  }
  require(url.host.empty() != (url.scheme == Tcp), "tcp:// alone has a host");
  require((url.port >= 1 && url.port <= 65535) == (url.scheme == Tcp), "tcp:// alone has a port");
  require(url.path.empty() != (url.scheme == File), "file:// alone has a path");
  require((url.host + url.path).find('\0') == std::string::npos, "the system sees whole names");
  require(parts(InitUrl::parse(spell(url))) == parts(url), "spelled out, it means the same");
}

}  // namespace dist_c10d::fuzz
