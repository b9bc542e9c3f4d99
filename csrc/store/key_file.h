// A table of keys in a file that processes take turns to lock.
//
// The format is that of libtorch's FileStore, so both may use one file: a log of records, each a
// key and then a value, and each of those a 32-bit length and then its bytes. The key "-k" erases
// "k". A writer that is killed leaves part of a record at the end. Readers stop before it, and the
// next writer cuts it off.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/descriptor.h"

namespace dist_c10d {

/// Not thread-safe. Failures are `std::runtime_error`s that leave it to the caller to name the
/// file.
class KeyFile {
 public:
  using Table = std::unordered_map<std::string, std::string>;
  enum class Access : uint8_t { Read, Write, Create };

  /// The first key of every such file, which tells it from files that must not be written to.
  static constexpr std::string_view kFirstKey = "refcount/";

  /// Holds the file's lock, for which it waits without limit.
  class Turn {
   public:
    Turn(KeyFile& file, Access access);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    const Table& table() const { return file_.table_; }
    void set(std::string_view key, std::string_view value) const;
    void erase(const std::string& key) const;
    void remove_file() const;

   private:
    KeyFile& file_;
    Descriptor locked_;
  };

  explicit KeyFile(std::string path) : path_(std::move(path)) {}

 private:
  void read_new_records(const Descriptor& locked);

  std::string path_;
  Table table_;
  /// How many bytes the table accounts for, and the last few of them, by which to know the file.
  size_t length_ = 0;
  std::string ending_;
};

}  // namespace dist_c10d
