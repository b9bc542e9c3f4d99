#include "dist_c10d/rendezvous/roster.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>

#include "dist_c10d/base/limits.h"
#include "dist_c10d/base/process.h"
#include "dist_c10d/base/text.h"
#include "dist_c10d/base/wire.h"

namespace dist_c10d {
namespace {

const std::string kInvitation = "invitation";
const std::string kArrivals = "arrivals";
const std::string kRoster = "roster";
// Once the group is known to be impossible, latecomers have this long to learn why.
constexpr Duration kObjectionGrace{1000};

/// Reads without waiting, and without a gap in which another process could delete the key.
std::optional<std::string> peek(const Store& store, const std::string& key) {
  const std::string absent = "-";
  if (!store.check({key})) return std::nullopt;
  const std::string value = store.compare_set(key, absent, absent);
  return value == absent || value.empty() ? std::nullopt : std::optional(value);
}

/// Appends the cards filed since the last call.
void collect_cards(const Store& meeting, std::vector<Card>& arrivals) {
  while (const auto bytes = peek(meeting, std::to_string(arrivals.size() + 1))) {
    arrivals.push_back(decode<Card>(*bytes));
  }
}

std::string find_objection(const Card& leader, const std::vector<Card>& arrivals) {
  std::vector<const Card*> by_rank(leader.size);
  by_rank[0] = &leader;
  for (const Card& card : arrivals) {
    const auto disagree = [&](const char* on, const auto& ours, const auto& theirs) {
      return c10::str("the ranks disagree on the ", on, ": ", leader.member.name(), " says ", ours,
                      " and ", card.member.name(), " says ", theirs);
    };
    if (card.size != leader.size) return disagree("world size", leader.size, card.size);
    if (card.backend != leader.backend) return disagree("backend", leader.backend, card.backend);
    if (const Card* other = std::exchange(by_rank.at(card.rank), &card)) {
      return c10::str("two processes claim one rank: ", other->member.name(), " and ",
                      card.member.name());
    }
  }
  return "";
}

std::string name_missing(const std::set<int>& present, const std::vector<int>& global_ranks,
                         const Patience& patience) {
  std::vector<std::string> missing;
  for (int rank = 0; rank < std::ssize(global_ranks); ++rank) {
    if (!present.contains(rank)) missing.push_back(c10::str("rank ", global_ranks[rank]));
  }
  return c10::str("waited ", describe(patience.timeout()), " for ", join(missing),
                  " to join the rendezvous");
}

/// Returns nothing if another process also acts as group rank 0. The caller then files a card with
/// that one, which reports the clash to everybody.
std::optional<Roster> lead(const Store& store, const Card& card,
                           const std::vector<int>& global_ranks, const Patience& patience) {
  Roster roster{.id = random_id(), .secret = random_id()};
  const PrefixStore meeting(hex(roster.id), store);
  store.set(kInvitation, hex(roster.id));

  bool displaced = false;
  std::optional<Patience> grace;
  const bool ended = patience.poll_until([&] {
    displaced = peek(store, kInvitation) != hex(roster.id);
    collect_cards(meeting, roster.cards);
    roster.objection = find_objection(card, roster.cards);
    if (roster.objection.empty()) return displaced || std::ssize(roster.cards) + 1 == card.size;
    if (!grace) grace.emplace(kObjectionGrace);
    return !grace->lasts();
  });
  if (displaced && roster.objection.empty() && std::ssize(roster.cards) + 1 < card.size) {
    return std::nullopt;
  }

  roster.cards.push_back(card);
  std::ranges::stable_sort(roster.cards, {}, &Card::rank);
  if (!ended && roster.objection.empty()) {
    std::set<int> present;
    for (const Card& arrival : roster.cards) present.insert(arrival.rank);
    roster.objection = name_missing(present, global_ranks, patience);
  }
  meeting.set(kRoster, encode(roster));
  // If this process serves the store, it stays long enough for the others to read the objection.
  if (!roster.objection.empty() && roster.cards.size() > 1) {
    Patience(5 * kWaitSlice).poll_until([] { return false; });
  }
  return roster;
}

Roster follow(const Store& store, const Card& card, const std::vector<int>& global_ranks,
              const Patience& patience) {
  std::optional<std::string> joined;
  std::optional<Roster> roster;
  std::vector<Card> arrivals;
  const bool ended = patience.poll_until([&] {
    const auto invitation = peek(store, kInvitation);
    if (joined) {
      const PrefixStore meeting(*joined, store);
      if (const auto bytes = peek(meeting, kRoster)) {
        roster = decode<Roster>(*bytes);
        if (std::ranges::count(roster->cards, card.nonce, &Card::nonce) != 0) return true;
      }
      // Read ahead of need: when time is up, the store may have gone with its process.
      if (patience.remaining() < Duration{500}) collect_cards(meeting, arrivals);
    }
    if (invitation && invitation != joined) {
      joined = invitation;
      roster.reset();
      arrivals.clear();
      const PrefixStore meeting(*joined, store);
      meeting.set(std::to_string(meeting.add(kArrivals, 1)), encode(card));
    }
    return false;
  });
  if (ended) return *roster;

  if (roster && roster->objection.empty() && card.rank < std::ssize(roster->cards)) {
    throw StoreError("waited ", describe(patience.timeout()), " for rank ", global_ranks[0],
                     " to start a rendezvous; the last one had ",
                     roster->cards[card.rank].member.name(),
                     ", so two processes may claim one rank");
  }
  std::set<int> present = {card.rank};
  for (const Card& arrival : arrivals) present.insert(arrival.rank);
  // With no invitation, or with everyone else here, it is the leader who is missing.
  if (!joined || roster || std::ssize(present) + 1 >= card.size) {
    throw StoreError(name_missing({}, {global_ranks[0]}, patience));
  }
  present.insert(0);
  throw StoreError(name_missing(present, global_ranks, patience));
}

}  // namespace

Members Roster::members() const {
  Members members;
  for (const Card& card : cards) members.push_back(card.member);
  return members;
}

bool Roster::is_on_one_host() const {
  return std::ranges::count(cards, cards.front().host_id, &Card::host_id) == std::ssize(cards);
}

bool Roster::is_crowded() const {
  std::set<int> cores;
  for (const Card& card : cards) cores.insert(card.cores.begin(), card.cores.end());
  return cards.size() > cores.size();
}

Card make_card(int rank, const std::vector<int>& global_ranks, const std::string& backend) {
  Card card{.nonce = random_id(),
            .rank = rank,
            .size = static_cast<int>(global_ranks.size()),
            .backend = backend,
            .member = {global_ranks[rank], getpid(), host_name()},
            .host_id = host_id(),
            .cores = usable_cores()};
  // Only shared memory asks about crowding, and as many cores as members settle the question.
  card.cores.resize(card.size > kMaxShmSize ? 0 : std::min(card.cores.size(), global_ranks.size()));
  return card;
}

Roster agree_on_roster(const Store& store, const Card& card, const std::vector<int>& global_ranks,
                       const Patience& patience) {
  std::optional<Roster> roster;
  if (card.rank == 0) roster = lead(store, card, global_ranks, patience);
  if (!roster) roster = follow(store, card, global_ranks, patience);
  if (!roster->objection.empty()) throw StoreError(roster->objection);
  return *std::move(roster);
}

void forget_roster(const Store& store, const Roster& roster) {
  const PrefixStore meeting(hex(roster.id), store);
  for (size_t arrival = 1; arrival < roster.cards.size(); ++arrival) {
    meeting.delete_key(std::to_string(arrival));
  }
  meeting.delete_key(kArrivals);
  meeting.delete_key(kRoster);
  store.delete_key(kInvitation);
}

}  // namespace dist_c10d
