// Whatever a store file holds, it is refused untouched, or all its readers see one table, which can
// be written to.
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <optional>

#include "fuzzer.h"
#include "store/key_file.h"

namespace dist_c10d::fuzz {
namespace {

using enum KeyFile::Access;

std::optional<KeyFile::Table> table_of(KeyFile& file) {
  try {
    return KeyFile::Turn(file, Read).table();
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

std::optional<KeyFile::Table> newcomers_table(const std::string& path) {
  KeyFile file(path);
  return table_of(file);
}

void append(const Descriptor& file, std::string_view bytes) {
  require(write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "the file grows");
}

}  // namespace

void check(std::string_view input) {
  const Descriptor memory(memfd_create("store", 0));
  const std::string path = "/proc/self/fd/" + std::to_string(memory.get());

  // One reader comes while the file is being written.
  const size_t choice = take_byte(input);
  const size_t cut = std::min(choice, input.size());
  KeyFile early(path);
  append(memory, input.substr(0, cut));
  table_of(early);
  append(memory, input.substr(cut));

  auto expected = newcomers_table(path);
  require(table_of(early) == expected, "readers agree");
  require(std::filesystem::file_size(path) == input.size(), "reading cuts nothing off");
  constexpr std::string_view kOpening("\x09\0\0\0refcount/", 13);
  require(expected.has_value() == kOpening.starts_with(input.substr(0, kOpening.size())),
          "a store is known by its opening");
  if (!expected) return;

  KeyFile writer(path);
  const std::string first_key(KeyFile::kFirstKey);
  KeyFile::Turn(writer, Write).set(first_key, input);
  (*expected)[first_key] = input;
  const std::string erased = expected->begin()->first;
  KeyFile::Turn(writer, Write).erase(erased);
  expected->erase(erased);
  require(table_of(writer) == expected, "a writer sees its writes, and no other change");
  require(table_of(early) == expected && newcomers_table(path) == expected, "so do the others");
}

}  // namespace dist_c10d::fuzz
