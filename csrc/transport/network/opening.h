#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "transport/transport.h"

namespace dist_c10d {

/// Carries openings by way of the hosts' leaders. Each member files a record for each host, with
/// its header and its parcels for that host's members. The leaders swap their hosts' records, and
/// pass what they get to their own members. Without shared memory, every member is a leader.
class Opening {
 public:
  /// `post` takes a transfer with any member. `record_bytes` is the most that a record holds.
  Opening(const Placement& placement, int rank, size_t record_bytes,
          std::function<void(Transfer&)> post);

  void post(const Exchange& exchange);
  bool test(Exchange& exchange);
  /// Whether it is waiting for other hosts.
  bool needs_network() const { return phase_ == Phase::Swapping; }

 private:
  enum class Phase : uint8_t { Collecting, Swapping, Sharing };

  /// Records that follow each other.
  struct Table {
    explicit Table(size_t capacity)
        : memory(std::make_unique_for_overwrite<std::byte[]>(capacity)), capacity(capacity) {}
    Bytes room() const { return {memory.get(), capacity}; }
    Bytes filled() const { return {memory.get(), size}; }
    std::byte* extend(size_t bytes) { return &memory[std::exchange(size, size + bytes)]; }
    void append(ConstBytes records) { copy_bytes(records, extend(records.size())); }

    std::unique_ptr<std::byte[]> memory;
    size_t capacity;
    size_t size = 0;
  };

  /// What goes to a leader and comes from it, or from another member of this host.
  struct Link {
    Link(size_t sent_bytes, size_t received_bytes) : outbox(sent_bytes), inbox(received_bytes) {}
    Table outbox;
    Table inbox;
    Transfer send;
    Transfer receive;
  };

  bool is_leader() const { return rank_ == neighbours_.front(); }
  Link& link_to_host(int host, uint64_t round) { return hosts_[2 * host + round % 2]; }
  void file_record(const Exchange& exchange, int host, Table& table) const;
  /// Reads those of one host's members, and returns their extent.
  ConstBytes read_records(const std::byte* records, int host, Exchange& exchange) const;
  void swap_with_leaders();
  void share_with_neighbours(Exchange& exchange);
  void post_receives(uint64_t round);

  const Placement& placement_;
  const int rank_;
  const int host_;
  /// The members of this host.
  const std::vector<int>& neighbours_;
  const std::function<void(Transfer&)> post_;

  Phase phase_ = Phase::Sharing;
  uint64_t round_ = 0;
  /// For a leader: two for each host, used in turn.
  std::deque<Link> hosts_;
  /// With each other member of this host or, if this is not the leader, with the leader.
  std::deque<Link> local_;
};

}  // namespace dist_c10d
