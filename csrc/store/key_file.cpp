#include "store/key_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <system_error>

namespace dist_c10d {
namespace {

using FieldLength = uint32_t;

constexpr char kErasure = '-';
constexpr size_t kEndingBytes = 64;

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

struct stat status_of(const Descriptor& file) {
  struct stat status{};
  checked(fstat(file.get(), &status));
  return status;
}

/// A file with no name can still be reached through /dev/fd.
bool was_removed(const Descriptor& file, const std::string& path) {
  const struct stat opened = status_of(file);
  if (opened.st_nlink > 0) return false;
  struct stat named{};
  return stat(path.c_str(), &named) != 0 || named.st_ino != opened.st_ino;
}

/// Opening it anew each time is what makes NFS show the writes of other hosts.
Descriptor open_and_lock(const std::string& path, KeyFile::Access access) {
  const bool may_create = access == KeyFile::Access::Create;
  const int flags = O_RDWR | O_CLOEXEC | O_NOCTTY | (may_create ? O_CREAT : 0);
  while (true) {
    Descriptor file(open(path.c_str(), flags, 0644));
    if (!file && errno == ENOENT && !may_create) throw std::runtime_error("it was removed");
    checked(file.get());
    if (!S_ISREG(status_of(file).st_mode)) throw std::runtime_error("it is not a regular file");
    const int lock = access == KeyFile::Access::Read ? LOCK_SH : LOCK_EX;
    checked(TEMP_FAILURE_RETRY(flock(file.get(), lock)));
    // The last holder of the lock may have removed the file.
    if (!was_removed(file, path)) return file;
  }
}

std::string read_at(const Descriptor& file, size_t offset, size_t most) {
  std::string bytes(most, '\0');
  size_t done = 0;
  while (done < most) {
    const auto at = static_cast<off_t>(offset + done);
    const size_t count = checked(pread(file.get(), &bytes[done], most - done, at));
    if (count == 0) break;
    done += count;
  }
  bytes.resize(done);
  return bytes;
}

void write_at(const Descriptor& file, size_t offset, std::string_view bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const auto at = static_cast<off_t>(offset + done);
    done += checked(pwrite(file.get(), &bytes[done], bytes.size() - done, at));
  }
}

std::string field(std::string_view bytes) {
  const auto length = static_cast<FieldLength>(bytes.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(bytes);
}

std::optional<std::string_view> take_field(std::string_view& rest) {
  FieldLength length = 0;
  if (rest.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, rest.data(), sizeof length);
  if (rest.size() - sizeof length < length) return std::nullopt;
  const std::string_view bytes = rest.substr(sizeof length, length);
  rest.remove_prefix(sizeof length + length);
  return bytes;
}

/// Applies the whole records at the start of `log`, and returns how many bytes they take.
size_t replay(std::string_view log, KeyFile::Table& table) {
  size_t whole = 0;
  for (std::string_view rest = log;; whole = log.size() - rest.size()) {
    const auto key = take_field(rest);
    const auto value = take_field(rest);
    if (!key || !value) return whole;
    if (key->starts_with(kErasure)) {
      table.erase(std::string(key->substr(1)));
    } else {
      table[std::string(*key)] = *value;
    }
  }
}

}  // namespace

void KeyFile::read_new_records(const Descriptor& locked) {
  if (length_ == 0) {
    const std::string opening = field(kFirstKey);
    if (!opening.starts_with(read_at(locked, 0, opening.size()))) {
      throw std::runtime_error("it holds something other than a store");
    }
  }
  const size_t start = length_ - ending_.size();
  const size_t size = status_of(locked).st_size;
  const std::string bytes = read_at(locked, start, std::max(size, start) - start);
  if (!bytes.starts_with(ending_)) throw std::runtime_error("it was replaced");

  length_ += replay(std::string_view(bytes).substr(ending_.size()), table_);
  const size_t kept = std::min(length_ - start, kEndingBytes);
  ending_ = bytes.substr(length_ - start - kept, kept);
}

KeyFile::Turn::Turn(KeyFile& file, Access access)
    : file_(file), locked_(open_and_lock(file.path_, access)) {
  file_.read_new_records(locked_);
}

// Closing is not enough while a child that is being spawned has a copy of the descriptor.
KeyFile::Turn::~Turn() { flock(locked_.get(), LOCK_UN); }

void KeyFile::Turn::set(std::string_view key, std::string_view value) const {
  const auto end = static_cast<off_t>(file_.length_);
  if (status_of(locked_).st_size > end) checked(ftruncate(locked_.get(), end));
  write_at(locked_, file_.length_, field(key) + field(value));
  file_.read_new_records(locked_);
}

void KeyFile::Turn::erase(const std::string& key) const { set(kErasure + key, ""); }

void KeyFile::Turn::remove_file() const { checked(unlink(file_.path_.c_str())); }

}  // namespace dist_c10d
