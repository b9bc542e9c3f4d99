// libtorch's own FileStore spins for ever on the record of a writer that was killed, and waits
// without limit, even to be constructed or destroyed, for a lock that a stopped process holds.
#include <filesystem>

#include "base/background.h"
#include "base/limits.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"
#include "store/key_file.h"

namespace dist_c10d {
namespace {

using enum KeyFile::Access;
using Turn = KeyFile::Turn;

// The keys mean what they do to libtorch.
constexpr char kUserKeyMark = '/';
constexpr std::string_view kHolders = KeyFile::kFirstKey;
constexpr std::string_view kDepartures = "cleanup/";

constexpr Duration kTimeToLeave{1000};

int64_t add_to(const Turn& turn, std::string_view key, int64_t amount) {
  const auto found = turn.table().find(std::string(key));
  const auto before = found == turn.table().end() ? 0 : parse_integer(found->second);
  if (!before) throw std::runtime_error("its key " + quote(key) + " holds no number");
  const auto sum = static_cast<int64_t>(static_cast<uint64_t>(*before) + amount);
  turn.set(key, std::to_string(sum));
  return sum;
}

void leave(KeyFile& file, int64_t num_workers) {
  const Turn turn(file, Write);
  const int64_t departures = add_to(turn, kDepartures, 1);
  const int64_t holders = add_to(turn, kHolders, -1);
  if (holders == 0 && num_workers >= 0 && departures >= num_workers) turn.remove_file();
}

/// For a `StoreConnection`, whose requests take turns and never wait for a key.
class KeyFileStore : public c10d::Store {
 public:
  using Value = StoreView::Value;
  using Keys = StoreView::Keys;

  KeyFileStore(std::string path, int64_t num_workers)
      : file_(std::move(path)), num_workers_(num_workers) {
    add_to(Turn(file_, Create), kHolders, 1);
  }

  ~KeyFileStore() override {
    const auto has_left = std::make_shared<std::atomic<bool>>();
    run_in_background_or_here(
        [file = std::move(file_), num_workers = num_workers_, has_left]() mutable {
          try {
            leave(file, num_workers);
          } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
            // The file is gone already, or will stay.
          }
          *has_left = true;
        });
    wait_uninterruptibly([&] { return has_left->load(); }, kTimeToLeave);
  }

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::intrusive_ptr<KeyFileStore>::reclaim_copy(this);
  }

  void set(const std::string& key, const Value& value) override {
    Turn(file_, Write).set(kUserKeyMark + key, to_text(value));
  }

  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    const bool only_looks = expected == desired && !expected.empty();
    const Turn turn(file_, only_looks ? Read : Write);
    const auto found = turn.table().find(kUserKeyMark + key);
    const bool is_there = found != turn.table().end();
    if (!is_there && !expected.empty()) return expected;
    if (is_there && found->second != to_text(expected)) return to_value(found->second);
    if (!only_looks) turn.set(kUserKeyMark + key, to_text(desired));
    return desired;
  }

  Value get(const std::string& key) override {
    const Turn turn(file_, Read);
    const auto found = turn.table().find(kUserKeyMark + key);
    if (found == turn.table().end()) throw std::runtime_error("it has no key " + quote(key));
    return to_value(found->second);
  }

  int64_t add(const std::string& key, int64_t amount) override {
    return add_to(Turn(file_, Write), kUserKeyMark + key, amount);
  }

  bool deleteKey(const std::string& key) override {
    const Turn turn(file_, Write);
    if (!turn.table().contains(kUserKeyMark + key)) return false;
    turn.erase(kUserKeyMark + key);
    return true;
  }

  bool check(const Keys& keys) override {
    const Turn turn(file_, Read);
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return turn.table().contains(kUserKeyMark + key); });
  }

  int64_t getNumKeys() override {
    const Turn turn(file_, Read);
    return std::ranges::count_if(
        turn.table(), [](const auto& entry) { return entry.first.starts_with(kUserKeyMark); });
  }

  void wait(const Keys& keys) override {
    if (!check(keys)) throw std::runtime_error("it lacks one of " + join(keys));
  }
  void wait(const Keys& keys, const Duration& /*timeout*/) override { wait(keys); }

 private:
  KeyFile file_;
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
  std::optional<c10::intrusive_ptr<KeyFileStore>> store;
  try {
    store = call_abandonably(deadline,
                             [path = std::filesystem::absolute(expand_home(path)), num_workers] {
                               return c10::make_intrusive<KeyFileStore>(path, num_workers);
                             });
  } catch (const std::exception& error) {
    throw StoreError("cannot open ", description, ": ", message_of(error));
  }
  if (!store) {
    throw StoreError("could not lock ", description, " within ", describe(deadline.timeout()));
  }
  return connection_to(*std::move(store), description);
}

}  // namespace

FileStore::FileStore(const std::string& path, int64_t num_workers, Duration timeout)
    : Store(Store(open_file(path, num_workers, timeout)).with_timeout(timeout)) {}

}  // namespace dist_c10d
