#include "membership/overlay.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/process.h"
#include "base/wire.h"

namespace dist_c10d {

/// The process's links and channels, in sets. Only one channel at a time adds links to a set, so a
/// pair of sets never gets two. Threads that create groups at once therefore have a set each.
class SharedLinks {
 public:
  struct Entry {
    uint64_t own_set;
    uint64_t far_set;
    Link link;
    Duration patience{};
  };
  /// A frame or, unless `state` is open, the end of them. If a whole link has ended, `sender` has
  /// no number.
  struct Arrival {
    ChannelId sender;
    Link::State state;
    Packet packet;
    Descriptor attachment;
  };
  struct Channel {
    std::list<Arrival> arrivals;
    std::set<ChannelId> correspondents;
  };
  struct LinkSet {
    std::map<uint64_t, Channel> channels;
    /// The number of the channel that may add links, or 0.
    uint64_t linker = 0;
    bool has_new_links = false;
    /// False once the two ends of one of its links may disagree on whether that exists.
    bool is_trusted = true;
  };

  LinkSet& set_of(const ChannelId& id) { return sets_.at(id.link_set); }
  Channel& channel(const ChannelId& id) { return set_of(id).channels.at(id.number); }
  Entry* find(const ChannelId& own, const ChannelId& other) {
    const auto found = entries_.find(key_of(own.link_set, other.link_set));
    return found == entries_.end() ? nullptr : &found->second;
  }
  int news() const { return epoll_.get(); }

  ChannelId open() {
    if (!epoll_) epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
    if (!epoll_) throw Unavailable(system_error_text("cannot watch the group's members"));
    const auto free = std::ranges::find_if(
        sets_, [](const auto& set) { return set.second.is_trusted && set.second.linker == 0; });
    const ChannelId id{free == sets_.end() ? random_id() : free->first, random_id()};
    LinkSet& set = sets_[id.link_set];
    set.channels[set.linker = id.number];
    set.has_new_links = false;
    return id;
  }

  /// Returns the links that no channel needs any more.
  std::vector<Link> close(const ChannelId& id) {
    for (const ChannelId& other : channel(id).correspondents) {
      if (Entry* entry = find(id, other)) hang_up(entry->link, other.number, id.number);
    }
    LinkSet& set = set_of(id);
    set.channels.erase(id.number);
    if (set.linker == id.number) {
      set.linker = 0;
      set.is_trusted &= !set.has_new_links;
    }
    if (!set.channels.empty()) return {};

    sets_.erase(id.link_set);
    std::vector<Link> unneeded;
    for (auto& [key, entry] : entries_) {
      if (entry.own_set == id.link_set) unneeded.push_back(std::move(entry.link));
    }
    std::erase_if(entries_, [](const auto& keyed) { return !keyed.second.link.socket(); });
    if (sets_.empty()) epoll_.close();
    return unneeded;
  }

  void add(Entry entry) {
    sets_.at(entry.own_set).has_new_links = true;
    const uint64_t key = key_of(entry.own_set, entry.far_set);
    subscribe(epoll_, entry.link.socket().get(), EPOLLIN | EPOLLOUT, key);
    entries_.insert_or_assign(key, std::move(entry));
  }

  /// Does nothing once the link has ended.
  void send(const ChannelId& own, const ChannelId& other, Packet packet, int attachment = -1) {
    channel(own).correspondents.insert(other);
    packet.to = other.number;
    packet.from = own.number;
    if (Entry* entry = find(own, other)) entry->link.send(encode(packet), attachment);
  }

  void read_all() {
    std::array<epoll_event, 64> events;
    for (int count = events.size(); std::cmp_equal(count, events.size());) {
      count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
      for (int i = 0; i < count; ++i) {
        const auto found = entries_.find(events[i].data.u64);
        if (found != entries_.end() && !read(found->second)) entries_.erase(found);
      }
    }
  }

 private:
  /// The ids are random. Both ends of a link may be in this process, so their order matters.
  static uint64_t key_of(uint64_t own_set, uint64_t far_set) { return own_set + 2 * far_set; }

  static void hang_up(Link& link, uint64_t to, uint64_t from) {
    link.send(encode(Packet{.to = to, .from = from, .is_hang_up = true}));
  }

  /// Returns whether the link goes on.
  bool read(Entry& entry) {
    LinkSet& set = sets_.at(entry.own_set);
    entry.link.flush();
    Link::State state = Link::State::Closed;
    try {
      while (const auto bytes = entry.link.try_receive())
        deliver(decode<Packet>(*bytes), entry, set);
      state = entry.link.state();
    } catch (const StoreError&) {
      set.is_trusted = false;
    }
    if (state == Link::State::Open) return true;
    set.is_trusted &= state != Link::State::Silent;
    for (auto& [number, channel] : set.channels)
      channel.arrivals.push_back({{entry.far_set}, state});
    return false;
  }

  static void deliver(Packet packet, Entry& entry, LinkSet& set) {
    Descriptor attachment = entry.link.take_attachment();
    const auto found = set.channels.find(packet.to);
    if (found == set.channels.end()) {
      if (!packet.is_hang_up) hang_up(entry.link, packet.from, packet.to);
      return;
    }
    const ChannelId sender{entry.far_set, packet.from};
    const auto state = packet.is_hang_up ? Link::State::Closed : Link::State::Open;
    found->second.correspondents.insert(sender);
    found->second.arrivals.push_back({sender, state, std::move(packet), std::move(attachment)});
  }

  Descriptor epoll_;
  std::map<uint64_t, LinkSet> sets_;
  std::map<uint64_t, Entry> entries_;
};

Overlay::Overlay()
    : links_(process_singleton<Synchronized<SharedLinks>>()), id_(links_.lock()->open()) {}

Overlay::~Overlay() {
  std::vector<Link> unneeded = links_.lock()->close(id_);
  const auto have_all_closed = [&] {
    std::erase_if(unneeded, [](Link& link) { return link.may_close(); });
    return unneeded.empty();
  };
  wait_uninterruptibly(have_all_closed, timing::kLongestFlush);
}

void Overlay::introduce(const std::vector<ChannelId>& ids, Topology topology, int rank) {
  topology_ = std::move(topology);
  rank_ = rank;
  neighbours_ = topology_.neighbours(rank);
  departures_ = std::make_shared<Departures>(ids.size());
  for (const ChannelId& id : ids) peers_.push_back({id});
  for (const int peer : neighbours_) neighbours_by_link_set_[ids[peer].link_set] = peer;
}

bool Overlay::has_link(int peer, bool (*test)(const Descriptor&)) const {
  const auto links = links_.lock();
  const SharedLinks::Entry* entry = links->find(id_, peers_[peer].id);
  return entry && (!test || test(entry->link.socket()));
}

void Overlay::add_link(int peer, Link link) {
  links_.lock()->add({id_.link_set, peers_[peer].id.link_set, std::move(link)});
}

void Overlay::tolerate_silence(Duration limit) {
  const auto links = links_.lock();
  for (const int peer : neighbours_) {
    SharedLinks::Entry* entry = links->find(id_, peers_[peer].id);
    if (entry && limit > entry->patience)
      close_when_silent(entry->link.socket(), entry->patience = limit);
  }
}

void Overlay::finish_linking() { links_.lock()->set_of(id_).linker = 0; }

void Overlay::distrust_links() { links_.lock()->set_of(id_).is_trusted = false; }

void Overlay::send(int peer, std::string frame, int attachment) {
  const Peer& hop = peers_[next_hop(peer)];
  if (hop.state != Link::State::Open) return;
  links_.lock()->send(id_, hop.id, {.origin = rank_, .target = peer, .frame = std::move(frame)},
                      attachment);
}

bool Overlay::collect() {
  auto arrivals = std::exchange(links_.lock()->channel(id_).arrivals, {});
  for (auto& [sender, state, packet, attachment] : arrivals) {
    const auto found = neighbours_by_link_set_.find(sender.link_set);
    if (found == neighbours_by_link_set_.end()) continue;
    Peer& neighbour = peers_[found->second];
    const bool concerns_it = sender == neighbour.id || sender.number == 0;
    if (!concerns_it || neighbour.state != Link::State::Open) continue;
    const auto [lowest, highest] = std::minmax(packet.origin, packet.target);
    neighbour.state = lowest < 0 || highest >= std::ssize(peers_) ? Link::State::Closed : state;
    if (neighbour.state != Link::State::Open) continue;
    if (const int target = packet.target; target != rank_) {
      links_.lock()->send(id_, peers_[target].id, std::move(packet));
    } else {
      peers_[packet.origin].frames.push_back(std::move(packet.frame));
      if (attachment) attachment_ = std::move(attachment);
    }
  }
  return !arrivals.empty();
}

std::optional<std::string> Overlay::take(int peer) {
  std::list<std::string>& frames = peers_[peer].frames;
  if (frames.empty()) return std::nullopt;
  std::string frame = std::move(frames.front());
  frames.pop_front();
  return frame;
}

void Overlay::read_links() { process_singleton<Synchronized<SharedLinks>>().lock()->read_all(); }

int Overlay::news() { return process_singleton<Synchronized<SharedLinks>>().lock()->news(); }

}  // namespace dist_c10d
