#include "membership/notice.h"

#include "base/wire.h"

namespace dist_c10d {

Notice Notice::parse(std::string_view frame) {
  auto notice = decode<Notice>(frame);
  if (notice.type > Type::Launches || notice.cause.kind > ErrorKind::StoreError) {
    throw StoreError("a notice of an unknown type");
  }
  return notice;
}

}  // namespace dist_c10d
