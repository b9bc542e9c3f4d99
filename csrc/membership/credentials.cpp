#include "membership/credentials.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/background.h"
#include "base/descriptor.h"
#include "base/process.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

constexpr size_t kMaxKeyBytes = 4096;

std::optional<std::string> home_folder() {
  if (auto home = environment("HOME")) return home;
  passwd user{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  getpwuid_r(geteuid(), &user, strings.data(), strings.size(), &found);
  return found ? std::optional<std::string>(user.pw_dir) : std::nullopt;
}

std::string key_file_in(const std::string& home) {
  // As under sudo, which may keep HOME. The folder's owner could not read a file that we made.
  struct stat folder{};
  const bool is_anothers = stat(home.c_str(), &folder) == 0 && folder.st_uid != geteuid();
  return home + "/.dist_c10d_key" + (is_anothers ? concat(".", geteuid()) : "");
}

bool is_private(const struct stat& file) { return (file.st_mode & (S_IRWXG | S_IRWXO)) == 0; }

/// Of several processes that race to make it, on any hosts, one wins, and none sees half a key.
void make_key_file(const std::string& path) {
  const std::string failure = "cannot make " + quote(path);
  const std::string draft = path + "." + hex(random_id());
  Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  check_system_call(static_cast<bool>(file), failure);
  const std::string text =
      hex(random_id()) + hex(random_id()) + hex(random_id()) + hex(random_id()) + '\n';
  struct stat status{};
  errno = ENOTSUP;  // For a file system that ignores permissions.
  const bool exists = fstat(file.get(), &status) == 0 && is_private(status) &&
                      write(file.get(), text.data(), text.size()) == std::ssize(text) &&
                      fsync(file.get()) == 0 &&
                      (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int reason = errno;
  file.close();
  unlink(draft.c_str());
  errno = reason;
  check_system_call(exists, failure);
}

/// Throws `std::system_error` if there can be no such file.
Key read_key_file(const std::string& path) {
  const auto open_it = [&] { return open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC); };
  Descriptor file(open_it());
  if (!file && errno == ENOENT) {
    make_key_file(path);
    file = Descriptor(open_it());
  }
  struct stat status{};
  check_system_call(file && fstat(file.get(), &status) == 0, "cannot read " + quote(path));
  errno = EPERM;
  check_system_call(status.st_uid == geteuid(), quote(path) + " belongs to another user");

  const auto refuse = [&](const char* problem) {
    return InvalidArgument("the key file ", quote(path), problem,
                           "; delete it, and a new one will be made");
  };
  if (!S_ISREG(status.st_mode)) throw refuse(" is not a plain file");
  if (!is_private(status)) throw refuse(" is open to other users. Run chmod 600 on it or, better");
  std::string text(kMaxKeyBytes + 1, '\0');
  const ssize_t count = read(file.get(), text.data(), text.size());
  check_system_call(count >= 0, "cannot read " + quote(path));
  if (std::cmp_greater(count, kMaxKeyBytes)) throw refuse(" is too long to be a key");
  text.resize(count);
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (trim(text).empty()) throw refuse(" is empty");
  return Key(std::string(trim(text)));
}

Credentials without_key(std::string reason) {
  return {Key::random(), KeySource::None, std::move(reason)};
}

Credentials from_home_folder() {
  const auto home = home_folder();
  if (!home) return without_key("there is no home folder");
  const std::string path = key_file_in(*home);
  try {
    return {read_key_file(path), KeySource::File, path};
  } catch (const std::system_error& error) {
    return without_key(error.what());
  }
}

}  // namespace

Credentials Credentials::of_user(const Deadline& deadline) {
  // The first signature takes milliseconds, which can pass while the store is being opened.
  run_in_background([] {
    try {
      Key().sign("");
    } catch (const Unavailable&) {  // NOLINT(bugprone-empty-catch): the next one says so.
    }
  });
  if (auto key = environment("DIST_C10D_KEY")) return {Key(*std::move(key)), KeySource::Variable};
  // A network file system can hang, which must not stop a job on one host.
  const Deadline patience(std::min(timing::kTimeToReadKeyFile, deadline.remaining()),
                          [&] { deadline.lasts(); });
  auto found = call_abandonably(patience, from_home_folder);
  return found ? *std::move(found) : without_key("the home folder does not answer");
}

}  // namespace dist_c10d
