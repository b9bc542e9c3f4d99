// A store in a file that processes take turns to lock. libtorch's own FileStore spins for ever on
// the record of a writer that was killed, and waits without limit, even to be constructed or
// destroyed, for a lock that a stopped process holds.
//
// The format is that of libtorch's FileStore, so both may use one file: a log of records, each a
// key and then a value, and each of those a 32-bit length and then its bytes. The key "-k" erases
// "k". A writer that is killed leaves part of a record at the end. Readers stop before it, and the
// next writer cuts it off.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <unordered_map>

#include "base/background.h"
#include "base/descriptor.h"
#include "base/limits.h"
#include "base/text.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

using FieldLength = uint32_t;
using Table = std::unordered_map<std::string, std::string>;
enum Access : uint8_t { Read, Write, Create };

// The keys mean what they do to libtorch. Every store file begins with `kHolders`, which tells it
// from files that must not be written to.
constexpr std::string_view kHolders = "refcount/";
constexpr std::string_view kDepartures = "cleanup/";
constexpr char kUserKeyMark = '/';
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
Descriptor open_and_lock(const std::string& path, Access access) {
  const bool may_create = access == Create;
  const int flags = O_RDWR | O_CLOEXEC | O_NOCTTY | (may_create ? O_CREAT : 0);
  while (true) {
    Descriptor file(open(path.c_str(), flags, 0644));
    if (!file && errno == ENOENT && !may_create) throw std::runtime_error("it was removed");
    checked(file.get());
    if (!S_ISREG(status_of(file).st_mode)) throw std::runtime_error("it is not a regular file");
    const int lock = access == Read ? LOCK_SH : LOCK_EX;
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
size_t replay(std::string_view log, Table& table) {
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

/// What this process has read of the file.
struct Log {
  std::string path;
  Table table;
  /// How many bytes the table accounts for, and the last few of them, by which to know the file.
  size_t length = 0;
  std::string ending;
};

/// Holds the file's lock, for which it waits without limit, and keeps the log up to date. Failures
/// are `std::runtime_error`s that leave it to the caller to name the file.
class Turn {
 public:
  Turn(Log& log, Access access) : log_(log), file_(open_and_lock(log.path, access)) {
    read_new_records();
  }
  // Closing is not enough while a child that is being spawned has a copy of the descriptor.
  ~Turn() { flock(file_.get(), LOCK_UN); }

  void set(std::string_view key, std::string_view value) const {
    const auto end = static_cast<off_t>(log_.length);
    if (status_of(file_).st_size > end) checked(ftruncate(file_.get(), end));
    write_at(file_, log_.length, field(key) + field(value));
    read_new_records();
  }

  int64_t add(std::string_view key, int64_t amount) const {
    const auto found = log_.table.find(std::string(key));
    const auto before = found == log_.table.end() ? 0 : parse_integer(found->second);
    if (!before) throw std::runtime_error("its key " + quote(key) + " holds no number");
    const auto sum = static_cast<int64_t>(static_cast<uint64_t>(*before) + amount);
    set(key, std::to_string(sum));
    return sum;
  }

 private:
  void read_new_records() const {
    auto& [path, table, length, ending] = log_;
    const std::string opening = field(kHolders);
    if (length == 0 && !opening.starts_with(read_at(file_, 0, opening.size())))
      throw std::runtime_error("it holds something other than a store");
    const size_t start = length - ending.size();
    const size_t size = status_of(file_).st_size;
    const std::string bytes = read_at(file_, start, std::max(size, start) - start);
    if (!bytes.starts_with(ending)) throw std::runtime_error("it was replaced");

    length += replay(std::string_view(bytes).substr(ending.size()), table);
    const size_t kept = std::min(length - start, kEndingBytes);
    ending = bytes.substr(length - start - kept, kept);
  }

  Log& log_;
  const Descriptor file_;
};

void leave(Log& log, int64_t num_workers) {
  try {
    const Turn turn(log, Write);
    const int64_t departures = turn.add(kDepartures, 1);
    const int64_t holders = turn.add(kHolders, -1);
    if (holders == 0 && num_workers >= 0 && departures >= num_workers) unlink(log.path.c_str());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is gone, or will stay.
  }
}

class FileBackend final : public StoreBackend {
 public:
  FileBackend(std::string path, int64_t num_workers)
      : log_{std::move(path)}, num_workers_(num_workers) {
    Turn(log_, Create).add(kHolders, 1);
  }

  ~FileBackend() override {
    finish_in_background(timing::kTimeToLeaveFile,
                         std::bind_front(leave, std::move(log_), num_workers_));
  }

  void set(const std::string& key, const std::string& value) override {
    Turn(log_, Write).set(kUserKeyMark + key, value);
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    const bool only_looks = expected == desired && !expected.empty();
    const Turn turn(log_, only_looks ? Read : Write);
    const auto found = log_.table.find(kUserKeyMark + key);
    const bool is_there = found != log_.table.end();
    if (!is_there && !expected.empty()) return expected;
    if (is_there && found->second != expected) return found->second;
    if (!only_looks) turn.set(kUserKeyMark + key, desired);
    return desired;
  }

  int64_t add(const std::string& key, int64_t amount) override {
    return Turn(log_, Write).add(kUserKeyMark + key, amount);
  }

  bool delete_key(const std::string& key) override {
    const Turn turn(log_, Write);
    if (!log_.table.contains(kUserKeyMark + key)) return false;
    turn.set(kErasure + (kUserKeyMark + key), "");
    return true;
  }

  bool check(const std::vector<std::string>& keys) override {
    const Turn turn(log_, Read);
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return log_.table.contains(kUserKeyMark + key); });
  }

  int64_t num_keys() override {
    const Turn turn(log_, Read);
    return std::ranges::count_if(
        log_.table, [](const auto& entry) { return entry.first.starts_with(kUserKeyMark); });
  }

 private:
  Log log_;
  int64_t num_workers_;
};

std::shared_ptr<StoreConnection> open_file(const std::string& path, int64_t num_workers,
                                           Duration timeout) {
  if (path.empty()) throw InvalidArgument("a FileStore needs a path");
  if (path.find('\0') != std::string::npos) {
    throw InvalidArgument("the path ", quote(path), " holds a null character");
  }
  if (num_workers < -1 || num_workers > kMaxWorldSize) {
    throw InvalidArgument("num_workers must be from -1 to ", kMaxWorldSize, ", not ", num_workers);
  }
  const std::string description = "the store file " + quote(path);
  const Deadline deadline(resolve_timeout(timeout, kStandardTimeout));
  const std::string expanded = expand_home(path);
  std::optional<std::shared_ptr<FileBackend>> store;
  try {
    store = call_abandonably(deadline, [path = std::filesystem::absolute(expanded), num_workers] {
      return std::make_shared<FileBackend>(path, num_workers);
    });
  } catch (const std::exception& error) {
    throw StoreError("cannot open ", description, ": ", message_of(error));
  }
  if (!store) {
    throw StoreError("could not lock ", description, " within ", describe(deadline.timeout()));
  }
  return make_shared_unless_forked<StoreConnection>(*std::move(store), description);
}

}  // namespace

FileStore::FileStore(const std::string& path, int64_t num_workers, Duration timeout)
    : Store(Store(open_file(path, num_workers, timeout)).with_timeout(timeout)) {}

}  // namespace dist_c10d
