#include "base/plugin.h"

#include <dlfcn.h>

#include <filesystem>

#include "dist_c10d/errors.h"

namespace dist_c10d {

void* load_plugin(const char* name, std::string_view left_out_because, int scope) {
  if (!left_out_because.empty()) {
    throw Unavailable("this build of dist_c10d has no ", name, ": ", left_out_because);
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const auto path = std::filesystem::path(self.dli_fname)
                        .replace_filename(c10::str("libdist_c10d_", name, ".so"));
  void* library = dlopen(path.c_str(), RTLD_NOW | scope);
  if (library == nullptr) throw Unavailable("cannot load ", name, ": ", dlerror());
  return library;
}

}  // namespace dist_c10d
