// Steps and streams as Gloo's sends and receives. A step is what Gloo's own all-to-all does, but a
// wait inside one of its collectives cannot be ended: if a peer dies in the middle of a payload, it
// lasts until Gloo's timeout. A wait for a send or a receive can be aborted at any time.
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <shared_mutex>

#include "base/background.h"
#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"
#include "transport/gloo/connect.h"
#include "transport/gloo/stock_gloo.h"

namespace dist_c10d {
namespace {

enum class Tag : uint8_t { Step, Stream, NeverSent };

// For all members together. A step costs a round trip, and on a busy host a time slice, so they are
// large. The buffers' pages are touched only as they are used.
constexpr size_t kOpeningBudget = size_t{256} << 10;
constexpr size_t kStepBudget = size_t{32} << 20;
constexpr size_t kHeaderRoom = round_up(sizeof(Header), alignof(max_align_t));

std::vector<at::Tensor> wrap(ConstBytes bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo, int rank, int size)
      : gloo_(std::move(gloo)),
        rank_(rank),
        size_(size),
        opening_bytes_(std::max<size_t>(std::bit_floor(kOpeningBudget / size), 1024)),
        step_bytes_(std::max(std::bit_floor(kStepBudget / size), opening_bytes_)),
        inboxes_(std::make_unique_for_overwrite<std::byte[]>(size * (kHeaderRoom + step_bytes_))),
        outboxes_(
            std::make_unique_for_overwrite<std::byte[]>(size * (kHeaderRoom + opening_bytes_))) {}

  Traits traits() const override {
    return {.opening_bytes = opening_bytes_, .step_bytes = step_bytes_, .pays_per_receiver = true};
  }

  // Gloo ends the process when a message is larger than its buffer, and accepts a shorter one, so
  // until the headers are known every buffer has the full size.
  Ticks open(std::span<Header> headers, std::span<Parcel> parcels) override {
    const Ticks start = ticks_now();
    Batch batch(*this);
    for_each_peer([&](int peer) {
      batch.receive(peer, Tag::Step, {inbox(peer), kHeaderRoom + opening_bytes_});
    });
    for_each_peer([&](int peer) {
      std::byte* outbox = outboxes_.get() + peer * (kHeaderRoom + opening_bytes_);
      std::memset(outbox, 0, kHeaderRoom);
      std::memcpy(outbox, &headers[rank_], sizeof(Header));
      copy_bytes(parcels[peer].outgoing, outbox + kHeaderRoom);
      batch.send(peer, Tag::Step, {outbox, kHeaderRoom + parcels[peer].outgoing.size()});
    });
    batch.wait();
    for_each_peer([&](int peer) {
      std::memcpy(&headers[peer], inbox(peer), sizeof(Header));
      parcels[peer].incoming = inbox(peer) + kHeaderRoom;
    });
    return ticks_now() - start;
  }

  void step(std::span<Parcel> parcels) override {
    Batch batch(*this);
    for_each_peer([&](int peer) {
      Parcel& parcel = parcels[peer];
      const bool is_free =
          parcel.destination != nullptr && parcel.destination != parcel.outgoing.data();
      std::byte* landing = is_free ? parcel.destination : inbox(peer);
      batch.receive(peer, Tag::Step, {landing, parcel.incoming_size});
      parcel.incoming = landing;
    });
    for_each_peer([&](int peer) { batch.send(peer, Tag::Step, parcels[peer].outgoing); });
    batch.wait();
  }

  void write(int peer, ConstBytes bytes) override {
    Batch batch(*this);
    batch.send(peer, Tag::Stream, bytes);
    batch.wait();
  }

  void read(int peer, Bytes bytes) override {
    Batch batch(*this);
    batch.receive(peer, Tag::Stream, bytes);
    batch.wait();
  }

  void interrupt() override {
    const std::lock_guard lock(mutex_);
    interrupted_ = true;
    for (c10d::Work* awaited : awaited_) awaited->abort();
  }

  // Gloo's thread spins when data comes for a transfer that was given up. Its abort() does nothing,
  // but a wait that times out closes every connection.
  void disconnect() override {
    const std::shared_lock lock(using_gloo_);
    if (!gloo_ || size_ == 1) return;
    std::byte unused{};
    auto tensors = wrap({&unused, 1});
    try {
      gloo_->recvAnysource(tensors, static_cast<int>(Tag::NeverSent))->wait(Duration{1});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the timeout.
    }
  }

  void close() override {
    const std::unique_lock lock(using_gloo_);
    gloo_.reset();
  }

 private:
  /// Transfers that are waited for together. Once it is destroyed, Gloo touches none of their
  /// bytes.
  class Batch {
   public:
    explicit Batch(GlooTransport& owner) : owner_(owner), using_gloo_(owner.using_gloo_) {}

    void send(int peer, Tag tag, ConstBytes bytes) {
      start(&c10d::Backend::send, peer, tag, bytes);
    }
    void receive(int peer, Tag tag, Bytes bytes) { start(&c10d::Backend::recv, peer, tag, bytes); }

    void wait() {
      for (const auto& [peer, work] : transfers_) {
        if (const auto symptom = owner_.wait_for(*work)) throw Disconnected(peer, *symptom);
      }
    }

   private:
    void start(auto method, int peer, Tag tag, ConstBytes bytes) {
      if (bytes.empty()) return;
      if (owner_.interrupted_) throw Disconnected(peer, "interrupted");
      auto tensors = wrap(bytes);
      try {
        transfers_.emplace_back(peer,
                                (*owner_.gloo_.*method)(tensors, peer, static_cast<int>(tag)));
      } catch (const std::exception& error) {
        throw Disconnected(peer, message_of(error));
      }
    }

    GlooTransport& owner_;
    std::shared_lock<std::shared_mutex> using_gloo_;
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> transfers_;
  };

  /// Returns what went wrong, if anything did.
  std::optional<std::string> wait_for(c10d::Work& work) {
    std::unique_lock lock(mutex_);
    if (interrupted_) return "interrupted";
    const auto entry = awaited_.insert(awaited_.end(), &work);
    lock.unlock();
    std::optional<std::string> symptom;
    try {
      // Deadlines are the monitor's: one that expired here would close every connection.
      if (!work.wait(kLongestTimeout)) symptom = "interrupted";
    } catch (const std::exception& error) {
      symptom = message_of(error);
    }
    lock.lock();
    awaited_.erase(entry);
    return symptom;
  }

  template <class Fn>
  void for_each_peer(Fn fn) const {
    // Each member starts with its neighbour, so that they do not all turn to rank 0 first.
    for (int distance = 1; distance < size_; ++distance) fn((rank_ + distance) % size_);
  }

  std::byte* inbox(int peer) const { return inboxes_.get() + peer * (kHeaderRoom + step_bytes_); }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_mutex using_gloo_;
  const int rank_;
  const int size_;
  const size_t opening_bytes_;
  const size_t step_bytes_;
  std::unique_ptr<std::byte[]> inboxes_;
  std::unique_ptr<std::byte[]> outboxes_;

  std::mutex mutex_;
  std::list<c10d::Work*> awaited_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace

std::unique_ptr<Transport> connect_gloo(Bootstrap& bootstrap, const Store& store,
                                        const Deadline& deadline) {
  survive_broken_pipes();
  const auto view = c10::make_intrusive<StoreView>(store, deadline.remaining());
  const Deadline while_all_are_here(deadline.remaining(), [&] { bootstrap.check_connected(); });
  std::optional<c10::intrusive_ptr<c10d::Backend>> gloo;
  try {
    gloo = call_abandonably(while_all_are_here,
                            [view, rank = bootstrap.rank(), size = bootstrap.size(),
                             address = bootstrap.address(), limit = deadline.remaining()] {
                              try {
                                return make_stock_gloo(view, rank, size, address, limit);
                              } catch (const std::exception& error) {
                                throw StoreError("Gloo could not connect: ", message_of(error));
                              }
                            });
    if (!gloo) throw StoreError("Gloo did not connect within ", describe(deadline.timeout()));
  } catch (...) {
    view->cancel();
    bootstrap.check_connected();  // A better reason, if there is one.
    throw;
  }
  bootstrap.vote("", deadline);  // After this, nobody needs our keys.
  view->forget_own_keys();
  return std::make_unique<GlooTransport>(*std::move(gloo), bootstrap.rank(), bootstrap.size());
}

}  // namespace dist_c10d
