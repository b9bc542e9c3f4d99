#include "serving/manifest.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "dist_c10d/sharded.h"

namespace dist_c10d {
namespace {

constexpr int kManifestFormat = 1;
constexpr const char* kManifestName = "manifest.json";

Manifest from_json(const nlohmann::json& saved, const std::filesystem::path& folder) {
  check_format("it", saved.at("format"), kManifestFormat);
  Manifest manifest{folder, saved.at("id"), saved.at("has_state"), saved.at("device") == "cuda",
                    saved.at("metadata")};
  for (const nlohmann::json& shard : saved.at("shards")) {
    const std::vector<std::vector<std::string>> states = shard.at("groups");
    manifest.shards.push_back({folder / shard.at("file").get<std::string>(),
                               c10::fmap(states, ProcessGroup::from_state)});
  }
  if (manifest.shards.empty()) throw InvalidArgument("it lists no shard");
  return manifest;
}

}  // namespace

Manifest Manifest::read(const std::string& folder) {
  // The program may change its folder before a follower has to be replaced.
  const auto path =
      std::filesystem::absolute(std::filesystem::path(expand_home(folder)) / kManifestName);
  if (!is_regular_file(path)) {
    throw InvalidArgument(quote(folder), " is no shard set: it has no ", kManifestName,
                          ", which save_sharded and dist-c10d shard write");
  }
  try {
    return from_json(nlohmann::json::parse(std::ifstream(path)), path.parent_path());
  } catch (const Error& error) {
    throw InvalidArgument("reading ", quote(path.string()), ": ", error.detail());
  } catch (const nlohmann::json::exception& error) {
    throw InvalidArgument(quote(path.string()), " is damaged: ", printable(error.what()));
  }
}

std::string embedding::find_shard_set(int64_t id, const std::string& saved_at) {
  const std::string listed = environment("DIST_C10D_SHARDS").value_or("");
  std::vector<std::string_view> folders = split(listed, ':');
  folders.emplace_back(saved_at);
  for (const std::string_view each : folders) {
    const std::string folder = expand_home(std::string(each));
    if (!folder.empty() && exists(std::filesystem::path(folder) / kManifestName) &&
        Manifest::read(folder).id == id) {
      return folder;
    }
  }
  throw InvalidArgument("this model's shards are no longer in ", quote(saved_at),
                        "; name their folder in DIST_C10D_SHARDS");
}

}  // namespace dist_c10d
