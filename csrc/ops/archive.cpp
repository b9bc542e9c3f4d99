// libtorch's reader gives a zip archive's records, but not their checksums. The miniz inside it
// comes with no header, and its validation rejects the sound files that torch writes. So the
// checksums are read from the archive's central directory; the offsets are those of PKWARE's
// APPNOTE.TXT, section 4.3.
#include "ops/archive.h"

#include <caffe2/serialize/crc_alt.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>

#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

using File = caffe2::serialize::ReadAdapterInterface;

/// Shorter than `size` where the file ends.
std::string read(const File& file, uint64_t offset, uint64_t size) {
  if (offset >= file.size()) return {};
  std::string bytes(std::min(size, file.size() - offset), '\0');
  bytes.resize(file.read(offset, bytes.data(), bytes.size()));
  return bytes;
}

uint64_t little_endian(std::string_view bytes, size_t offset, size_t width) {
  if (offset + width > bytes.size()) throw InvalidArgument("it is damaged: its index is cut short");
  uint64_t value = 0;
  for (size_t i = width; i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[offset + i]);
  return value;
}

/// Empty if the file is no zip archive.
std::string read_directory(const File& file) {
  constexpr size_t kLocatorBytes = 20;
  constexpr size_t kEndBytes = 22;
  constexpr size_t kLongestTail = kLocatorBytes + kEndBytes + UINT16_MAX;  // with a comment
  const size_t tail_bytes = std::min(file.size(), kLongestTail);
  if (tail_bytes < kEndBytes || read(file, 0, 2) != "PK") return {};
  const std::string tail = read(file, file.size() - tail_bytes, tail_bytes);
  const size_t end = tail.rfind("PK\5\6", tail_bytes - kEndBytes);
  if (end == std::string::npos) throw InvalidArgument("it is truncated: its end is missing");

  if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, 4, "PK\6\7") != 0) {
    return read(file, little_endian(tail, end + 16, 4), little_endian(tail, end + 12, 4));
  }
  const std::string zip64_end = read(file, little_endian(tail, end - kLocatorBytes + 8, 8), 56);
  return read(file, little_endian(zip64_end, 48, 8), little_endian(zip64_end, 40, 8));
}

struct Entry {
  std::string record;
  uint64_t checksum;
};

std::vector<Entry> parse_directory(std::string_view directory) {
  constexpr size_t kFixedBytes = 46;
  std::vector<Entry> entries;
  while (directory.size() >= kFixedBytes) {
    const auto field = [&](size_t at, size_t width) { return little_endian(directory, at, width); };
    const std::string_view path = directory.substr(kFixedBytes, field(28, 2));
    // Records are named from inside the archive's one top folder.
    entries.push_back({std::string(path.substr(path.find('/') + 1)), field(16, 4)});
    const size_t size = kFixedBytes + path.size() + field(30, 2) + field(32, 2);
    directory.remove_prefix(std::min(size, directory.size()));
  }
  return entries;
}

}  // namespace

std::vector<std::string> verified_records(const std::shared_ptr<File>& file) {
  const std::vector<Entry> entries = parse_directory(read_directory(*file));
  if (entries.empty()) return {};
  caffe2::serialize::PyTorchStreamReader archive(file);
  std::vector<char> chunk(size_t{256} << 10);
  std::vector<std::string> names;
  for (const auto& [record, expected] : entries) {
    names.push_back(record);
    if (expected == 0) continue;  // It is empty, or was saved without a checksum.
    auto reader =
        archive.createChunkReaderIter(record, archive.getRecordSize(record), chunk.size());
    uint32_t checksum = 0;
    while (const size_t size = reader.next(chunk.data()))
      checksum = crc32_fast(chunk.data(), size, checksum);
    if (checksum != expected)
      throw InvalidArgument("it is damaged: ", quote(record), " does not match its checksum");
  }
  return names;
}

}  // namespace dist_c10d
