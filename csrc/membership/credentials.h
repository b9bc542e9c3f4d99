#pragma once

#include <string>

#include "base/key.h"
#include "base/waiting.h"

namespace dist_c10d {

enum class KeySource : uint8_t {
  /// There is no usable file, and the key is a random one.
  None,
  File,
  Variable,
  /// The members agreed on it when their job began, or were handed it by MPI.
  Job,
};

/// Unless the user has chosen a key, it is enough to be the same user on the same host.
inline bool trusts_own_user(KeySource source) {
  return source == KeySource::None || source == KeySource::File;
}

/// What a process shows in order to be admitted to a group.
struct Credentials {
  /// With DIST_C10D_KEY, else the key file in the home folder, which is made if it is missing.
  /// Throws `InvalidArgument` if that file is empty or open to others.
  static Credentials of_user(const Deadline& deadline);
  static Credentials of_job(Key secret) { return {std::move(secret), KeySource::Job}; }

  Key key;
  KeySource source = KeySource::None;
  /// The path of the key file, or why there is none.
  std::string detail;

  /// Keeps apart the jobs of one user. Empty if no launcher gives one.
  std::string job_name;
  /// The process is a member already. It then accepts a replacement that has no job name.
  bool is_rejoining = false;
  /// Rank 0 serves the store, so a rank 0 of another job that is met there has taken its place.
  bool is_on_store_of_rank_0 = false;
};

}  // namespace dist_c10d
