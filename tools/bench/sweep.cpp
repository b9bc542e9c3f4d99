#include "bench/sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bench/measure.h"
#include "bench/turns.h"

namespace dist_c10d::bench {
namespace {

constexpr int kBatches = 5;

/// What stands between commas. CLI11's own lists skip an empty item without a word.
cli::Arguments items_of(const std::string& list) {
  cli::Arguments items;
  std::istringstream text(list + ',');
  for (std::string item; std::getline(text, item, ','); items.push_back(item)) {
    if (item.empty()) throw CLI::ValidationError('"' + list + "\" has an empty item");
  }
  return items;
}

/// If the option is repeated, the last list counts.
template <class Item>
void add_list(cli::Options& options, const std::string& name, std::vector<Item>& list,
              Item (*parse)(const std::string&), const std::string& help) {
  options.add_option(name, help)->option_text("LIST")->each([&list, parse](const auto& text) {
    list.clear();
    std::ranges::transform(items_of(text), std::back_inserter(list), parse);
  });
}

/// Returns the text as the validator rewrote it.
std::string validated(std::string text, const CLI::Validator& validator) {
  const std::string problem = validator(text);
  if (!problem.empty()) throw CLI::ValidationError(problem);
  return text;
}

Collective parse_collective(const std::string& name) {
  validated(name, CLI::IsMember(cli::Arguments(kCollectiveNames.begin(), kCollectiveNames.end())));
  return Collective(std::ranges::find(kCollectiveNames, name) - kCollectiveNames.begin());
}

int64_t parse_size(const std::string& text) {
  const auto bytes = validated(cli::as_decimal(text), CLI::AsSizeValue(/*kb_is_1000=*/false));
  return std::stoll(validated(bytes, CLI::Range(int64_t{1}, int64_t{1} << 40)));
}

struct Figures {
  Figures(const Case& job, int64_t bytes, double seconds, int64_t wrong)
      : microseconds(seconds * 1e6),
        algorithm_bandwidth(static_cast<double>(bytes) / seconds / 1e9),
        bus_bandwidth(algorithm_bandwidth * job.bus_factor()),
        wrong(wrong) {}

  double microseconds;
  double algorithm_bandwidth;
  double bus_bandwidth;
  int64_t wrong;
};

struct Row {
  Case job;
  int64_t bytes = 0;
  /// By form.
  std::array<std::optional<Figures>, 2> figures;
};

Row measure_row(const Contender& contender, Collective collective, int64_t size,
                const Sweep& sweep) {
  const Case job(collective, size, contender.element_size, contender.rank, contender.ranks);
  if (job.is_of_messages() && job.ranks < 2) {
    throw cli::UsageError(fmt::format("{} needs at least 2 ranks", job.name()));
  }
  Row row{job, job.count * contender.element_size};
  for (const Form form : {Form::OutOfPlace, Form::InPlace}) {
    const std::optional<Trial> trial = contender.prepare(job, form);
    if (!trial) continue;
    // This first call also pays for what is set up on demand.
    const int64_t wrong_at_first = count_wrong(contender, job, *trial);
    const Timer timer(contender, job, *trial, sweep.touches, sweep.seconds / kBatches);
    std::array<double, kBatches> batches{};
    for (double& batch : batches) batch = timer.seconds_per_call();
    std::ranges::sort(batches);
    const int64_t wrong = std::max(wrong_at_first, count_wrong(contender, job, *trial));
    row.figures[static_cast<size_t>(form)].emplace(job, row.bytes, batches[kBatches / 2], wrong);
  }
  return row;
}

void print_heading(const Contender& contender, const Case& job) {
  fmt::print("#\n# {}: {} ranks, backend {}, {} on {}\n", job.name(), contender.ranks,
             contender.backend, contender.dtype, contender.device);
  std::puts(R"(#                                    out-of-place                          in-place
#       size       count        time   algbw   busbw #wrong        time   algbw   busbw #wrong
#        (B)  (elements)        (us)  (GB/s)  (GB/s)               (us)  (GB/s)  (GB/s))");
}

void print_row(const Row& row) {
  fmt::print("{:12}{:12}", row.bytes, row.job.count);
  for (const auto& figures : row.figures) {
    if (figures) {
      fmt::print("{:12.2f}{:8.2f}{:8.2f}{:7}", figures->microseconds, figures->algorithm_bandwidth,
                 figures->bus_bandwidth, figures->wrong);
    } else {
      fmt::print("{0:>12}{0:>8}{0:>8}{0:>7}", "-");
    }
  }
  std::puts("");
  std::fflush(stdout);
}

void print_json(const Contender& contender, const std::vector<Row>& rows) {
  nlohmann::ordered_json report{{"backend", contender.backend},
                                {"device", contender.device},
                                {"dtype", contender.dtype},
                                {"ranks", contender.ranks}};
  for (const Row& row : rows) {
    for (const bool in_place : {false, true}) {
      const auto& figures = row.figures[in_place];
      if (!figures) continue;
      report["results"].push_back({{"collective", row.job.name()},
                                   {"bytes", row.bytes},
                                   {"in_place", in_place},
                                   {"time_us", figures->microseconds},
                                   {"algbw_gb_s", figures->algorithm_bandwidth},
                                   {"busbw_gb_s", figures->bus_bandwidth},
                                   {"wrong", figures->wrong}});
    }
  }
  std::puts(report.dump(2).c_str());
  std::fflush(stdout);
}

bool is_wrong(const Row& row) {
  return std::ranges::any_of(row.figures, [](auto& figures) { return figures && figures->wrong; });
}

}  // namespace

void add_sweep_options(cli::Options& options, Sweep& sweep) {
  add_list(options, "-c,--collectives", sweep.collectives, parse_collective,
           "such as all_reduce,ping_pong (default: the five collectives)");
  add_list(options, "-s,--sizes", sweep.sizes, parse_size,
           "bytes, such as 8,4K,16M (default: ten sizes from 8 to 64M)");
  options.add_seconds("--seconds", sweep.seconds,
                      "about how long to time each figure (default: 0.05)");
  options.add_flag("--touch", sweep.touches, "write each call's input, and read its output");
  options.add_option("--turns", sweep.turns_folder)->group("");
  options.add_flag("--json", sweep.json, "print JSON instead of tables");
}

void run_sweep(const Sweep& sweep, const Contender& contender) {
  if (!sweep.turns_folder.empty())
    return take_turns(contender, sweep.turns_folder, sweep.seconds / kBatches);
  if (sweep.touches && contender.device != "cpu") throw cli::UsageError("--touch needs the CPU");
  const bool prints_tables = contender.rank == 0 && !sweep.json;
  std::vector<Row> rows;
  for (const Collective collective : sweep.collectives) {
    for (size_t i = 0; i < sweep.sizes.size(); ++i) {
      rows.push_back(measure_row(contender, collective, sweep.sizes[i], sweep));
      if (prints_tables && i == 0) print_heading(contender, rows.back().job);
      if (prints_tables) print_row(rows.back());
    }
  }
  if (contender.rank == 0 && sweep.json) print_json(contender, rows);
  if (std::ranges::any_of(rows, is_wrong)) throw std::runtime_error("some results were wrong");
}

}  // namespace dist_c10d::bench
