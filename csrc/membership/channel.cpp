#include "membership/channel.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/process.h"
#include "base/wire.h"

namespace dist_c10d {
namespace {

// For last words that a busy peer's socket has had no room for.
constexpr Duration kLongestFlush{1000};

void close_gently(std::vector<Link> links) {
  const auto is_flushed = [](Link& link) {
    // Closing over unread bytes resets the connection, and the peer may be flushing too.
    while (link.try_receive()) {
    }
    return link.flush() || link.state() != Link::State::Open;
  };
  const auto have_all_closed = [&] {
    std::erase_if(links, is_flushed);
    return links.empty();
  };
  wait_uninterruptibly(have_all_closed, kLongestFlush);
}

}  // namespace

/// The process's links and channels. Its methods expect `mutex` to be held.
class SharedLinks {
 public:
  struct Entry {
    uint64_t own_set;
    uint64_t far_set;
    Link link;
    Duration patience{};
  };

  ChannelId open(Channel& channel) {
    if (!epoll) epoll = Descriptor(epoll_create1(EPOLL_CLOEXEC));
    if (!epoll) throw Unavailable(system_error_text("cannot watch the group's members"));
    const auto free =
        std::ranges::find_if(sets, [](const auto& set) { return set.second.is_free(); });
    const ChannelId id{free == sets.end() ? random_id() : free->first, random_id()};
    LinkSet& set = sets[id.link_set];
    set.channels.emplace(id.number, &channel);
    set.is_linking = true;
    return id;
  }

  /// Returns the links that no channel needs any more.
  std::vector<Link> close(const Channel& channel) {
    const auto [own_set, number] = channel.id_;
    LinkSet& set = sets.at(own_set);
    set.channels.erase(number);
    if (channel.is_linking_) {
      set.is_linking = false;
      set.is_trusted &= !channel.has_added_links_;
    }
    for (const ChannelId& other : channel.correspondents_) {
      if (Entry* entry = find(channel.id_, other)) hang_up(entry->link, other.number, number);
    }
    if (!set.channels.empty()) return {};

    sets.erase(own_set);
    std::vector<Link> unneeded;
    for (auto& [key, entry] : entries_) {
      if (entry.own_set == own_set) unneeded.push_back(std::move(entry.link));
    }
    std::erase_if(entries_, [](const auto& keyed) { return !keyed.second.link.socket(); });
    if (sets.empty()) epoll.close();
    return unneeded;
  }

  Entry* find(const ChannelId& own, const ChannelId& other) {
    const auto found = entries_.find(key_of(own.link_set, other.link_set));
    return found == entries_.end() ? nullptr : &found->second;
  }

  void add(Entry entry) {
    const uint64_t key = key_of(entry.own_set, entry.far_set);
    epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.u64 = key}};
    if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, entry.link.socket().get(), &event) != 0) {
      throw Unavailable(system_error_text("cannot watch the group's members"));
    }
    entries_.insert_or_assign(key, std::move(entry));
  }

  void read_all() {
    std::array<epoll_event, 64> events;
    for (int count = events.size(); std::cmp_equal(count, events.size());) {
      count = epoll_wait(epoll.get(), events.data(), events.size(), 0);
      for (int i = 0; i < count; ++i) {
        const auto found = entries_.find(events[i].data.u64);
        if (found != entries_.end() && !read(found->second)) entries_.erase(found);
      }
    }
  }

  struct LinkSet {
    bool is_free() const { return is_trusted && !is_linking; }

    std::map<uint64_t, Channel*> channels;
    bool is_linking = false;
    /// False once the two ends of one of its links may disagree on whether that exists.
    bool is_trusted = true;
  };

  std::mutex mutex;
  Descriptor epoll;
  std::map<uint64_t, LinkSet> sets;

 private:
  /// The ids are random. Both ends of a link may be in this process, so their order matters.
  static uint64_t key_of(uint64_t own_set, uint64_t far_set) { return own_set + 2 * far_set; }

  static void hang_up(Link& link, uint64_t to, uint64_t from) {
    link.send(encode(Packet{.to = to, .from = from, .is_hang_up = true}));
  }

  /// Returns whether the link goes on.
  bool read(Entry& entry) {
    LinkSet& set = sets.at(entry.own_set);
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
    for (const auto& [number, channel] : set.channels)
      channel->arrivals_.push_back({{entry.far_set}, state});
    return false;
  }

  static void deliver(Packet packet, Entry& entry, const LinkSet& set) {
    Descriptor attachment = entry.link.take_attachment();
    const auto found = set.channels.find(packet.to);
    if (found == set.channels.end()) {
      if (!packet.is_hang_up) hang_up(entry.link, packet.from, packet.to);
      return;
    }
    Channel& channel = *found->second;
    const ChannelId sender{entry.far_set, packet.from};
    channel.correspondents_.insert(sender);
    channel.arrivals_.push_back({sender,
                                 packet.is_hang_up ? Link::State::Closed : Link::State::Open,
                                 std::move(packet.frame), std::move(attachment)});
  }

  std::unordered_map<uint64_t, Entry> entries_;
};

Channel::Channel() : links_(process_singleton<SharedLinks>()) {
  const std::lock_guard lock(links_.mutex);
  id_ = links_.open(*this);
}

Channel::~Channel() {
  std::unique_lock lock(links_.mutex);
  std::vector<Link> unneeded = links_.close(*this);
  lock.unlock();
  close_gently(std::move(unneeded));
}

bool Channel::has_link(const ChannelId& other) const {
  const std::lock_guard lock(links_.mutex);
  return links_.find(id_, other) != nullptr;
}

void Channel::add_link(const ChannelId& other, Link link) {
  const std::lock_guard lock(links_.mutex);
  has_added_links_ = true;
  links_.add({id_.link_set, other.link_set, std::move(link)});
}

void Channel::finish_linking() {
  const std::lock_guard lock(links_.mutex);
  is_linking_ = links_.sets.at(id_.link_set).is_linking = false;
}

void Channel::distrust_links() {
  const std::lock_guard lock(links_.mutex);
  links_.sets.at(id_.link_set).is_trusted = false;
}

void Channel::tolerate_silence(const ChannelId& other, Duration limit) {
  const std::lock_guard lock(links_.mutex);
  SharedLinks::Entry* entry = links_.find(id_, other);
  if (entry && limit > entry->patience)
    close_when_silent(entry->link.socket(), entry->patience = limit);
}

bool Channel::awaits_acknowledgement(const ChannelId& other) const {
  const std::lock_guard lock(links_.mutex);
  const SharedLinks::Entry* entry = links_.find(id_, other);
  return entry && dist_c10d::awaits_acknowledgement(entry->link.socket());
}

bool Channel::is_same_user(const ChannelId& other) const {
  const std::lock_guard lock(links_.mutex);
  const SharedLinks::Entry* entry = links_.find(id_, other);
  return entry && dist_c10d::is_same_user(entry->link.socket());
}

void Channel::send(const ChannelId& to, std::string frame, int attachment) {
  const std::string packet = encode(Packet{to.number, id_.number, false, std::move(frame)});
  const std::lock_guard lock(links_.mutex);
  correspondents_.insert(to);
  if (SharedLinks::Entry* entry = links_.find(id_, to)) entry->link.send(packet, attachment);
}

std::list<Channel::Arrival> Channel::take_arrivals() {
  const std::lock_guard lock(links_.mutex);
  return std::exchange(arrivals_, {});
}

void Channel::read_links() {
  auto& links = process_singleton<SharedLinks>();
  const std::lock_guard lock(links.mutex);
  links.read_all();
}

const Descriptor& Channel::news() { return process_singleton<SharedLinks>().epoll; }

}  // namespace dist_c10d
