#include "membership/link.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/process.h"
#include "base/wire.h"

namespace dist_c10d {
namespace {

constexpr size_t kLengthBytes = 8;

struct alignas(cmsghdr) RoomForDescriptor {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

/// Returns what sendmsg does.
ssize_t send_with(const Descriptor& socket, std::string& bytes, const Descriptor& attachment) {
  iovec data{bytes.data(), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  RoomForDescriptor room;
  if (const int fd = attachment.get(); fd >= 0) {
    message.msg_control = room.bytes.data();
    message.msg_controllen = room.bytes.size();
    cmsghdr* control = CMSG_FIRSTHDR(&message);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(control), &fd, sizeof(int));
  }
  return sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

}  // namespace

Descriptor listen_for_members(const Address& address) {
  Descriptor listener = listen_on(address);
  if (!listener) throw StoreError(system_error_text("cannot listen for the group's members"));
  return listener;
}

void Link::send(std::string_view frame, int attachment) {
  Descriptor copy(attachment < 0 ? -1 : fcntl(attachment, F_DUPFD_CLOEXEC, 0));
  outgoing_.push_back({encode(std::string(frame)), std::move(copy)});
  flush();
}

bool Link::flush() {
  while (!outgoing_.empty()) {
    auto& [bytes, attachment] = outgoing_.front();
    const ssize_t sent = send_with(socket_, bytes, attachment);
    // A broken connection shows on the receiving side, but only one call is told why.
    if (sent < 0 && (errno == ETIMEDOUT || errno == EHOSTUNREACH || errno == ENETUNREACH))
      state_ = State::Silent;
    if (sent < 0) return false;
    attachment.close();
    if (bytes.erase(0, sent).empty()) outgoing_.pop_front();
  }
  return true;
}

bool Link::fill(size_t size) {
  while (state_ == State::Open && incoming_.size() < size) {
    std::array<char, 4096> buffer;
    iovec data{buffer.data(), std::min(buffer.size(), size - incoming_.size())};
    RoomForDescriptor room;
    msghdr message{.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = room.bytes.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
    const ssize_t count = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count <= 0) {
      const bool ended_by_peer = count == 0 || errno == ECONNRESET || errno == EPIPE;
      state_ = ended_by_peer ? State::Closed : State::Silent;
      return false;
    }
    incoming_.append(buffer.data(), count);
    if (const cmsghdr* control = CMSG_FIRSTHDR(&message);
        control && control->cmsg_type == SCM_RIGHTS) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(control), sizeof(int));
      attachment_ = Descriptor(fd);
    }
  }
  return incoming_.size() >= size;
}

std::optional<std::string> Link::try_receive(size_t most_bytes) {
  if (!fill(kLengthBytes)) return std::nullopt;
  const auto length = decode<uint64_t>(std::string_view(incoming_).substr(0, kLengthBytes));
  if (length > most_bytes) state_ = State::Closed;
  if (state_ != State::Open || !fill(kLengthBytes + length)) return std::nullopt;
  return std::exchange(incoming_, {}).substr(kLengthBytes);
}

bool Link::may_close() {
  // Closing over unread bytes resets the connection, and the peer may be flushing too.
  while (try_receive()) {
  }
  return flush() || state_ != State::Open;
}

}  // namespace dist_c10d
