#include <gtest/gtest.h>

#include <fstream>

#include "base/process.h"
#include "base/text.h"
#include "membership/roster.h"

namespace dist_c10d::testing {
namespace {

namespace fs = std::filesystem;

class Cgroups : public ::testing::Test {
 protected:
  ~Cgroups() override { fs::remove_all(root); }

  void write(const fs::path& file, const std::string& text) const {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }
  std::vector<int64_t> cores() const {
    std::vector<int64_t> all;
    for (const CpuQuota& quota : cpu_quotas(root)) all.push_back(quota.cores);
    return all;
  }

  const fs::path root = fs::temp_directory_path() / ("dist_c10d-" + hex(random_id()));
};

TEST_F(Cgroups, Version2HasAQuotaAtAnyLevel) {
  write("proc/self/cgroup", "0::/pod/step/task\n");
  write("sys/fs/cgroup/pod/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/pod/step/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/step/task/cpu.max", "150000 100000\n");
  EXPECT_EQ(cores(), (std::vector<int64_t>{8, 1}));
}

TEST_F(Cgroups, AContainerSeesItsOwnAtTheTop) {
  write("proc/self/cgroup", "5:cpuset:/docker/c\n4:cpu,cpuacct:/docker/c\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cores(), std::vector<int64_t>{2});
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_TRUE(cores().empty());
}

TEST(Quotas, AreExceededOnlyByThoseWhoShareThem) {
  const auto members_in = [](uint64_t first, uint64_t second) {
    return Roster{.entries = {{.quotas = {{first, 1}}}, {.quotas = {{second, 1}}}}};
  };
  EXPECT_TRUE(members_in(7, 7).exceeds_a_quota());
  EXPECT_FALSE(members_in(7, 8).exceeds_a_quota());
}

}  // namespace
}  // namespace dist_c10d::testing
