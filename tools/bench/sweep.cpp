#include "bench/sweep.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <sstream>

#include "bench/measure.h"

namespace dist_c10d::bench {
namespace {

template <class Item>
std::vector<Item> parse_list(const std::string& text, Item (*parse)(const std::string&)) {
  std::vector<Item> items;
  std::istringstream stream(text + ',');
  for (std::string item; std::getline(stream, item, ',');) items.push_back(parse(item));
  return items;
}

Collective parse_collective(const std::string& name) {
  const auto found = std::ranges::find(kCollectiveNames, name);
  if (found != kCollectiveNames.end()) return Collective(found - kCollectiveNames.begin());
  std::string known;
  for (const std::string_view collective : kCollectiveNames) known.append(" ").append(collective);
  throw cli::UsageError('"' + name + "\" is not one of" + known);
}

int64_t parse_size(const std::string& text) {
  const size_t unit =
      text.empty() ? text.npos : std::string_view("KMG").find(std::toupper(text.back()));
  if (unit == text.npos) return cli::parse_integer(text, 1, int64_t{1} << 40);
  return cli::parse_integer(text.substr(0, text.size() - 1), 1, 1 << 20) << (10 * (unit + 1));
}

struct Figures {
  Figures(const Case& job, int64_t bytes, const Measurement& measured)
      : microseconds(measured.seconds_per_call * 1e6),
        algorithm_bandwidth(static_cast<double>(bytes) / measured.seconds_per_call / 1e9),
        bus_bandwidth(algorithm_bandwidth * job.bus_factor()),
        wrong(measured.wrong) {}

  double microseconds;
  double algorithm_bandwidth;
  double bus_bandwidth;
  int64_t wrong;
};

struct Row {
  Case job;
  int64_t bytes = 0;
  /// By placement.
  std::array<std::optional<Figures>, 2> figures;
};

Row measure_row(const Contender& contender, Collective collective, int64_t size, double seconds) {
  const Case job(collective, size, contender.element_size, contender.rank, contender.ranks);
  if (job.is_of_messages() && job.ranks < 2) {
    throw cli::UsageError(std::string(job.name()) + " needs at least 2 ranks");
  }
  Row row{job, job.count * contender.element_size};
  for (const Placement placement : {Placement::OutOfPlace, Placement::InPlace}) {
    if (const auto measured = measure(contender, job, placement, seconds)) {
      row.figures[static_cast<size_t>(placement)].emplace(job, row.bytes, *measured);
    }
  }
  return row;
}

void print_heading(const Contender& contender, const Case& job) {
  std::printf("#\n# %s: %d ranks, backend %s, %s on %s\n", std::string(job.name()).c_str(),
              contender.ranks, contender.backend.c_str(), contender.dtype.c_str(),
              contender.device.c_str());
  std::puts(R"(#                                    out-of-place                          in-place
#       size       count        time   algbw   busbw #wrong        time   algbw   busbw #wrong
#        (B)  (elements)        (us)  (GB/s)  (GB/s)               (us)  (GB/s)  (GB/s))");
}

void print_row(const Row& row) {
  std::printf("%12" PRId64 "%12" PRId64, row.bytes, row.job.count);
  for (const auto& figures : row.figures) {
    if (figures) {
      std::printf("%12.2f%8.2f%8.2f%7" PRId64, figures->microseconds, figures->algorithm_bandwidth,
                  figures->bus_bandwidth, figures->wrong);
    } else {
      std::printf("%12s%8s%8s%7s", "-", "-", "-", "-");
    }
  }
  std::puts("");
  std::fflush(stdout);
}

void print_json(const Contender& contender, const std::vector<Row>& rows) {
  std::printf(R"({"backend": "%s", "device": "%s", "dtype": "%s", "ranks": %d, "results": [)",
              contender.backend.c_str(), contender.device.c_str(), contender.dtype.c_str(),
              contender.ranks);
  const char* separator = "\n  ";
  for (const Row& row : rows) {
    for (const bool in_place : {false, true}) {
      const auto& figures = row.figures[in_place];
      if (!figures) continue;
      std::printf(R"(%s{"collective": "%s", "bytes": %)" PRId64 R"(, "in_place": %s, )"
                  R"("time_us": %.6g, "algbw_gb_s": %.6g, "busbw_gb_s": %.6g, "wrong": %)" PRId64
                  "}",
                  separator, std::string(row.job.name()).c_str(), row.bytes,
                  in_place ? "true" : "false", figures->microseconds, figures->algorithm_bandwidth,
                  figures->bus_bandwidth, figures->wrong);
      separator = ",\n  ";
    }
  }
  std::puts("\n]}");
  std::fflush(stdout);
}

bool is_wrong(const Row& row) {
  return std::ranges::any_of(row.figures, [](auto& figures) { return figures && figures->wrong; });
}

}  // namespace

std::vector<cli::Option> sweep_options(Sweep& sweep) {
  return {
      {"collectives", 'c', "LIST", "such as all_reduce,ping_pong (default: the five collectives)",
       [&](auto& text) { sweep.collectives = parse_list(text, parse_collective); }},
      {"sizes", 's', "LIST", "bytes, such as 8,4K,16M (default: ten sizes from 8 to 64M)",
       [&](auto& text) { sweep.sizes = parse_list(text, parse_size); }},
      {"seconds", 0, "SECONDS", "about how long to time each figure (default: 0.05)",
       [&](auto& text) { sweep.seconds = cli::parse_seconds(text); }},
      {"json", 0, "", "print JSON instead of tables", [&](auto&) { sweep.json = true; }},
  };
}

void run_sweep(const Sweep& sweep, const Contender& contender) {
  const bool prints_tables = contender.rank == 0 && !sweep.json;
  std::vector<Row> rows;
  for (const Collective collective : sweep.collectives) {
    for (size_t i = 0; i < sweep.sizes.size(); ++i) {
      rows.push_back(measure_row(contender, collective, sweep.sizes[i], sweep.seconds));
      if (prints_tables && i == 0) print_heading(contender, rows.back().job);
      if (prints_tables) print_row(rows.back());
    }
  }
  if (contender.rank == 0 && sweep.json) print_json(contender, rows);
  if (std::ranges::any_of(rows, is_wrong)) throw std::runtime_error("some results were wrong");
}

}  // namespace dist_c10d::bench
