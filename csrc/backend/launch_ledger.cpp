#include "backend/launch_ledger.h"

#include <algorithm>
#include <ranges>

#include "backend/header.h"
#include "base/hash.h"

namespace dist_c10d {

void LaunchLedger::Sequence::agree_up_to(int64_t count) {
  for (; verdict.agreed < count; ++verdict.agreed) calls.pop_front();
}

LaunchLedger::LaunchLedger(Members members, int rank, const std::vector<int>& parents)
    : members_(std::move(members)),
      rank_(rank),
      is_on_(parents.size() > 1),
      collectives_{GpuBackend::kEveryone, is_on_ ? parents[rank] : -1} {
  for (int member = 0; member < std::ssize(parents); ++member) {
    if (parents[member] == rank) collectives_.children[member];
  }
}

LaunchLedger::Sequence& LaunchLedger::sequence(int peer, bool is_incoming) {
  if (peer == GpuBackend::kEveryone) return collectives_;
  const std::pair key(peer, is_incoming);
  if (const auto found = messages_.find(key); found != messages_.end()) return found->second;
  return messages_[key] = is_incoming ? Sequence{peer, -1, {{peer, {}}}} : Sequence{peer, peer};
}

void LaunchLedger::note(const Collective& call) {
  if (!is_on_) return;
  const MutexLock lock(mutex_);
  collectives_.calls.emplace_back(call);
}

void LaunchLedger::note(const Message& message) {
  if (!is_on_) return;
  const MutexLock lock(mutex_);
  Collective& call = sequence(message.peer, !message.is_send).calls.emplace_back();
  call.dtype = message.dtype;
  call.sends.push_back(message.block);
}

LaunchLedger::Position LaunchLedger::position(int peer) {
  if (!is_on_) return {};
  const MutexLock lock(mutex_);
  return {peer, sequence(peer, false).noted(), sequence(peer, true).noted()};
}

void LaunchLedger::note_finished(const Position& position) {
  const MutexLock lock(mutex_);
  for (const bool is_incoming : {false, true}) {
    int64_t& finished = sequence(position.peer, is_incoming).finished;
    finished = std::max(finished, is_incoming ? position.receives : position.calls);
  }
}

bool LaunchLedger::all_reach(const Position& position, int64_t LaunchFrame::* count) {
  const MutexLock lock(mutex_);
  return sequence(position.peer, false).verdict.*count >= position.calls &&
         sequence(position.peer, true).verdict.*count >= position.receives;
}

uint64_t LaunchLedger::number_for(const Sequence& sequence, const Collective& call) const {
  if (sequence.is_of_messages()) {
    const uint64_t number = mix(mix(0, static_cast<uint64_t>(call.dtype)), call.sends[0].size());
    return sequence.is_root() ? -number : number;
  }
  // Each member takes away what the next one adds, if that has the same signature.
  const Header header = make_header(call, rank_);
  const uint64_t signature = mix(0, header.signature);
  return header.balance + mix(signature, rank_) - mix(signature, (rank_ + 1) % members_.size());
}

std::string LaunchLedger::describe(const Sequence& sequence, const Collective& call) const {
  if (!sequence.is_of_messages()) return dist_c10d::describe(call, members_);
  return concat("called ", sequence.is_root() ? "a receive" : "a send", " of ",
                call.sends[0].size() / c10::elementSize(call.dtype), " ", call.dtype, " elements");
}

std::vector<uint64_t> LaunchLedger::take_sums(Sequence& sequence) {
  std::vector<uint64_t> sums;
  const auto lags = [](const auto& child) { return child.second.sums.empty(); };
  while (sequence.summed < sequence.noted() && std::ranges::none_of(sequence.children, lags)) {
    const Collective& call = sequence.calls[sequence.summed - sequence.verdict.agreed];
    const bool is_barrier = !sequence.is_of_messages() && call.primitive == Primitive::Barrier;
    if (is_barrier && !advance_messages()) break;
    uint64_t& sum = sums.emplace_back(number_for(sequence, call));
    for (auto& [rank, child] : sequence.children) {
      sum += child.sums.front();
      child.sums.pop_front();
    }
    ++sequence.summed;
  }
  return sums;
}

void LaunchLedger::advance(Sequence& sequence) {
  LaunchFrame& verdict = sequence.verdict;
  std::vector<uint64_t> sums = verdict.is_disputed ? std::vector<uint64_t>() : take_sums(sequence);
  int64_t finished = sequence.finished;
  for (const auto& [rank, child] : sequence.children) finished = std::min(finished, child.finished);

  if (sequence.is_root()) {
    const auto dispute = std::ranges::find_if(sums, [](uint64_t sum) { return sum != 0; });
    sequence.agree_up_to(verdict.agreed + (dispute - sums.begin()));
    verdict.is_disputed |= dispute != sums.end();
    verdict.finished = std::min(finished, verdict.agreed);
  } else if (std::exchange(sequence.reported_finished, finished) != finished || !sums.empty()) {
    tell(sequence, sequence.parent,
         {.type = LaunchFrame::Type::Report, .sums = std::move(sums), .finished = finished});
  }
  if (std::exchange(sequence.verdict_told, verdict) != verdict) {
    for (const int child : std::views::keys(sequence.children)) tell(sequence, child, verdict);
  }
  if (!verdict.is_disputed || sequence.descriptions.contains(rank_)) return;
  const std::string& own = sequence.descriptions[rank_] = describe(sequence, sequence.calls[0]);
  if (sequence.is_root()) return;
  tell(sequence, sequence.is_of_messages() ? sequence.peer : 0,
       {.type = LaunchFrame::Type::Description, .text = own});
}

bool LaunchLedger::advance_messages() {
  bool have_agreed = true;
  for (Sequence& sequence : std::views::values(messages_)) {
    advance(sequence);
    have_agreed &= !sequence.verdict.is_disputed &&
                   (sequence.is_root() || sequence.verdict.heard == sequence.summed);
  }
  return have_agreed;
}

bool LaunchLedger::have_messages_agreed() {
  const MutexLock lock(mutex_);
  return advance_messages();
}

void LaunchLedger::advance() {
  const MutexLock lock(mutex_);
  advance_messages();
  advance(collectives_);
}

void LaunchLedger::receive(int peer, const LaunchFrame& frame) {
  using enum LaunchFrame::Type;
  if (frame.type == Mismatch) throw dist_c10d::Mismatch(frame.text);
  const MutexLock lock(mutex_);
  Sequence& concerned =
      sequence(frame.of_messages ? peer : GpuBackend::kEveryone, frame.type != Verdict);
  if (frame.type == Report && concerned.children.contains(peer)) {
    Child& child = concerned.children.at(peer);
    child.sums.insert(child.sums.end(), frame.sums.begin(), frame.sums.end());
    child.finished = frame.finished;
    if (frame.of_messages) concerned.verdict.heard += std::ssize(frame.sums);
  } else if (frame.type == Verdict && frame.agreed >= concerned.verdict.agreed &&
             frame.agreed <= concerned.summed - frame.is_disputed) {
    concerned.agree_up_to(frame.agreed);
    concerned.verdict = frame;
  } else if (frame.type == Description) {
    concerned.descriptions[peer] = frame.text;
    throw_if_described(concerned);
  } else {
    throw dist_c10d::Mismatch(members_[peer].name(), " tells of launches that were never made");
  }
  advance(concerned);
  if (frame.of_messages) advance(collectives_);  // A barrier may have waited for this.
}

void LaunchLedger::tell(const Sequence& sequence, int peer, LaunchFrame frame) const {
  frame.of_messages = sequence.is_of_messages();
  send_(peer, frame);
}

void LaunchLedger::throw_if_described(const Sequence& sequence) const {
  if (sequence.descriptions.size() < (sequence.is_of_messages() ? 2 : members_.size())) return;
  Members members;
  std::string descriptions;
  for (const auto& [rank, text] : sequence.descriptions) {
    members.push_back(members_[rank]);
    descriptions += text;
    descriptions.resize(members.size() * kDescriptionBytes);
  }
  try {
    throw_mismatch(descriptions, members);
  } catch (const Mismatch& error) {
    if (sequence.is_of_messages())
      tell(sequence, sequence.peer, {.type = LaunchFrame::Type::Mismatch, .text = error.detail()});
    throw;
  }
}

}  // namespace dist_c10d
