#include "backend/cpu/chain.h"

#include <algorithm>

#include "backend/cpu/reduce.h"

namespace dist_c10d {

Chain::Chain(HostsTransport& transport, int rank)
    : transport_(transport),
      rank_(rank),
      last_(transport.placement().size() - 1),
      route_(find_route(transport.placement(), last_, rank, BetweenHosts::Chain)) {}

void Chain::start(const Collective& call) {
  call_ = &call;
  asked_ = added_ = passed_ = 0;
  pieces_.clear();
  // The owners take turns, so that none gets all its results at once.
  const int first_owner = call.primitive == Primitive::AllReduce ? last_ : 0;
  const size_t longest = std::ranges::max(call.sends, {}, &Block::size).size();
  for (size_t offset = 0; offset < longest; offset += kPieceBytes) {
    for (int owner = first_owner; owner <= last_; ++owner) {
      const ConstBytes term = clip(call.sends[owner].bytes, offset, kPieceBytes);
      if (!term.empty()) pieces_.push_back({owner, offset, term});
    }
  }
}

bool Chain::advance() {
  while (true) {
    if (passed_ < added_ && std::ranges::all_of(slot(passed_).sends, &Transfer::test)) {
      ++passed_;
    } else if (asked_ < std::min(pieces_.size(), passed_ + kSlots)) {
      ask_for(asked_++);
    } else if (added_ < asked_ && slot(added_).receive.test()) {
      add_to(added_++);
    } else {
      return passed_ == pieces_.size();
    }
  }
}

Bytes Chain::partial(size_t piece) {
  const size_t size = partial_size(pieces_[piece].term.size(), call_->dtype);
  std::vector<std::byte>& buffer = slot(piece).partial;
  if (buffer.size() < size) buffer.resize(size);
  return {buffer.data(), size};
}

void Chain::ask_for(size_t piece) {
  if (rank_ == 0) return;
  transport_.post(slot(piece).receive.receiving({rank_ - 1, Lane::Partial}, partial(piece)));
}

void Chain::add_to(size_t piece) {
  accumulate(partial(piece), pieces_[piece].term, /*is_first=*/rank_ == 0, call_->dtype, call_->op);
  if (rank_ == last_) return deliver(piece);
  transport_.post(slot(piece).sends[0].sending({rank_ + 1, Lane::Partial}, partial(piece)));
}

void Chain::deliver(size_t piece) {
  const auto [owner, offset, term] = pieces_[piece];
  const Bytes result = owner == rank_ ? call_->receives[rank_].bytes.subspan(offset, term.size())
                                      : partial(piece).first(term.size());
  conclude(partial(piece), result, last_ + 1, call_->dtype, call_->op);
  Transfer* send = slot(piece).sends.data();
  const auto send_to = [&](int peer) {
    transport_.post(send++->sending({peer, Lane::Block, last_}, result));
  };
  if (owner != rank_) send_to(owner);
  if (call_->primitive == Primitive::AllReduce) std::ranges::for_each(route_.to, send_to);
}

}  // namespace dist_c10d
