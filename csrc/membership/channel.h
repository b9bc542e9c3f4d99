#pragma once

#include <list>
#include <set>

#include "base/waiting.h"
#include "membership/link.h"

namespace dist_c10d {

class SharedLinks;

struct ChannelId {
  /// The set of links that it uses. One link at most joins two sets.
  uint64_t link_set = 0;
  uint64_t number = 0;

  auto operator<=>(const ChannelId&) const = default;
  static void fields(auto& self, auto& visit) { visit(self.link_set, self.number); }
};

/// What a link carries, from one channel to another.
struct Packet {
  uint64_t to = 0;
  uint64_t from = 0;
  bool is_hang_up = false;
  std::string frame;

  static void fields(auto& self, auto& visit) {
    visit(self.to, self.from, self.is_hang_up, self.frame);
  }
};

/// One member's share of this process's links, which last as long as any channel uses them.
///
/// Only one channel at a time adds links to a set, so a pair of sets never gets two. Threads that
/// create groups at once therefore have a set each.
class Channel {
 public:
  /// A frame or, unless `state` is open, the end of them. If a whole link has ended, `sender` has
  /// no number.
  struct Arrival {
    ChannelId sender;
    Link::State state = Link::State::Open;
    std::string frame;
    Descriptor attachment;
  };

  /// Throws `Unavailable`.
  Channel();
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  /// Hangs up on the channels that it has had to do with, and on any that write to it later.
  ~Channel();

  const ChannelId& id() const { return id_; }

  bool has_link(const ChannelId& other) const;
  void add_link(const ChannelId& other, Link link);
  /// Its group exists, so both ends have each link that it added.
  void finish_linking();
  /// Makes later groups connect afresh.
  void distrust_links();

  /// A link counts as silent after the longest `limit` that any group has given it.
  void tolerate_silence(const ChannelId& other, Duration limit);
  bool awaits_acknowledgement(const ChannelId& other) const;
  bool is_same_user(const ChannelId& other) const;

  /// Never blocks, and does nothing once the link has ended.
  void send(const ChannelId& to, std::string frame, int attachment = -1);
  /// What `read_links` has found for this channel.
  std::list<Arrival> take_arrivals();

  /// Reads, and goes on writing, every link of the process.
  static void read_links();
  /// While any channel exists, this becomes readable when there is cause to call `read_links`.
  static const Descriptor& news();

 private:
  friend class SharedLinks;

  SharedLinks& links_;
  ChannelId id_;
  // The mutex of `links_` guards these.
  std::list<Arrival> arrivals_;
  std::set<ChannelId> correspondents_;
  bool is_linking_ = true;
  bool has_added_links_ = false;
};

}  // namespace dist_c10d
