#include "membership/door.h"

#include "base/process.h"
#include "base/socket.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

Address address_of(uint64_t meeting) { return Address::local("dist_c10d.door." + hex(meeting)); }

}  // namespace

Door::Door(uint64_t meeting, Key secret)
    : listener_(listen_on(address_of(meeting))), secret_(std::move(secret)) {
  if (!listener_) throw StoreError(system_error_text("cannot listen for the group's members"));
}

void Door::serve() const {
  // No more than can have been waiting, so that a flood does not keep the caller here.
  for (int served = 0; listener_ && served < SOMAXCONN; ++served) {
    const Descriptor visitor = accept_from(listener_);
    if (!visitor) return;
    if (is_same_user(visitor))
      send(visitor.get(), secret_.reveal().data(), Key::kBytes, MSG_NOSIGNAL);
  }
}

const std::optional<Key>& DoorVisit::secret() {
  if (secret_ || is_in_vain_) return secret_;
  if (!socket_) {
    socket_ = connect_to(address_of(meeting_), Deadline(kWaitSlice));
    if (!socket_ && errno == EAGAIN) return secret_;  // Its queue is full.
    if (!socket_ && errno != ECONNREFUSED)
      throw StoreError(system_error_text("cannot connect to the group's first member"));
    is_in_vain_ = !socket_ || !is_same_user(socket_);
  }
  if (!is_in_vain_) {
    std::string bytes(Key::kBytes, '\0');
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count < 0 && errno == EAGAIN) return secret_;
    is_in_vain_ = count != std::ssize(bytes);
    if (!is_in_vain_) secret_.emplace(std::move(bytes));
  }
  socket_.close();
  return secret_;
}

}  // namespace dist_c10d
