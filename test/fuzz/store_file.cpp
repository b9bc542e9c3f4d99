// Whatever a store file holds, it is refused untouched, or all its readers see one table, which can
// be written to.
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <optional>

#include "base/descriptor.h"
#include "dist_c10d/errors.h"
#include "dist_c10d/store.h"
#include "fuzzer.h"

namespace dist_c10d::fuzz {
namespace {

std::optional<Store> open_store(const std::string& path) {
  try {
    return FileStore(path);
  } catch (const StoreError& error) {
    require(error.detail().find("cannot open") != std::string::npos, "it is refused at once");
    return std::nullopt;
  }
}

void append(const Descriptor& file, std::string_view bytes) {
  lseek(file.get(), 0, SEEK_END);
  require(write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "the file grows");
}

}  // namespace

void check(std::string_view input) {
  const Descriptor memory(memfd_create("store", 0));
  const std::string path = "/proc/self/fd/" + std::to_string(memory.get());

  // One reader comes while the file is being written.
  const size_t choice = take_byte(input);
  const std::string_view start = input.substr(0, choice);
  append(memory, start);
  const auto early = open_store(path);
  constexpr std::string_view kOpening("\x09\0\0\0refcount/", 13);
  require(!early || kOpening.starts_with(start.substr(0, kOpening.size())),
          "a store is known by its opening");
  require(early || std::filesystem::file_size(path) == start.size(), "a refusal changes nothing");
  if (!early) return;
  append(memory, input.substr(start.size()));

  const auto late = open_store(path);
  if (!late) return;  // Its count of holders is no number.
  const int64_t others = late->num_keys() - late->check({"key"});
  late->set("key", std::string(input));
  require(early->get("key") == input && early->num_keys() == others + 1,
          "readers see a write, and no other change");
  require(early->delete_key("key") && late->num_keys() == others, "and an erasure");
}

}  // namespace dist_c10d::fuzz
