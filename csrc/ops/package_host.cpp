#include "ops/package_host.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <dlfcn.h>
#include <sys/utsname.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "base/text.h"

namespace dist_c10d {
namespace {

/// Compiled code needs libtorch.so, which brings libtorch's part for GPUs. It lies beside the rest.
void* load_libtorch() {
  Dl_info cpu_part{};
  dladdr(reinterpret_cast<void*>(&at::get_cpu_capability), &cpu_part);
  const auto path = std::filesystem::path(cpu_part.dli_fname).replace_filename("libtorch.so");
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) throw Unavailable("a package needs libtorch.so: ", dlerror());
  return library;
}

/// As the kernel names them, each between spaces.
std::string processor_features() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line + ' ';
  }
  return {};
}

/// `needed` has Inductor's names for sets of instructions, and the kernel's.
void check_processor(const std::string& needed) {
  static const std::map<std::string_view, std::string_view> kKernelNames = {
      {"avx512", "avx512f"},
      {"neon", "asimd"},
      {"sve128", "sve"},
      {"sve256", "sve"},
      {"invalid_vec_isa", ""}};
  const std::string offered = processor_features();
  const std::string words = lowercase(needed);
  std::set<std::string_view> lacking;
  for (const std::string_view word : split(words, ' ')) {
    const std::string_view feature = kKernelNames.contains(word) ? kKernelNames.at(word) : word;
    if (!feature.empty() && offered.find(c10::str(' ', feature, ' ')) == offered.npos)
      lacking.insert(word);
  }
  if (!lacking.empty() && !offered.empty())
    throw Unavailable("it was compiled for a processor with ", join(lacking),
                      ", which this one lacks");
}

/// 90 for 9.0. The core has no CUDA header, so it asks the runtime that libtorch has loaded.
int64_t compute_capability(void* libtorch, int device_index) {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  constexpr const char* kName = "cudaDeviceGetAttribute";
  void* function = dlsym(RTLD_DEFAULT, kName);
  if (function == nullptr) function = dlsym(libtorch, kName);
  const auto get_attribute = reinterpret_cast<int (*)(int*, int, int)>(function);
  if (device_index < 0)
    device_index = static_cast<uint8_t>(at::detail::getCUDAHooks().getCurrentDevice());
  int major = 0;
  int minor = 0;
  if (get_attribute == nullptr || get_attribute(&major, kMajor, device_index) != 0 ||
      get_attribute(&minor, kMinor, device_index) != 0) {
    throw Unavailable("there is no GPU ", device_index, " here");
  }
  return 10 * major + minor;
}

}  // namespace

void prepare_host_for(std::map<std::string, std::string> metadata, int device_index, bool has_ptx) {
  void* libtorch = load_libtorch();
  const std::string device = metadata["AOTI_DEVICE_KEY"];
  if (device != "cpu" && !(device == "cuda" && at::hasCUDA()))
    throw Unavailable("it was compiled for ", printable(device),
                      ", and there is no such device here");

  utsname host{};
  uname(&host);
  const std::string machine = metadata.try_emplace("AOTI_MACHINE", host.machine).first->second;
  if (machine != host.machine)
    throw Unavailable("it was compiled for ", printable(machine), ", and this is ", host.machine);
  check_processor(metadata["AOTI_CPU_ISA"] + ' ' + metadata["dist_c10d.cpu_features"]);

  const auto needed = parse_integer(metadata["AOTI_COMPUTE_CAPABILITY"]);
  if (device != "cuda" || !needed) return;
  const int64_t offered = compute_capability(libtorch, device_index);
  if (offered < *needed || (offered / 10 != *needed / 10 && !has_ptx)) {
    throw Unavailable("it was compiled for a GPU of compute capability ", *needed / 10, ".",
                      *needed % 10, ", and this one has ", offered / 10, ".", offered % 10);
  }
}

}  // namespace dist_c10d
