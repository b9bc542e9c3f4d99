#include "store/forwarder.h"

#include <poll.h>

#include <array>
#include <thread>

#include "base/background.h"
#include "base/limits.h"

namespace dist_c10d {
namespace {

constexpr Duration kTimeToConnect{1000};

struct End {
  Descriptor socket;
  /// What came from the other end, and has yet to go out at this one.
  std::string unsent;
};
using Passage = std::array<End, 2>;

/// Returns false once the connection has ended.
bool pass_on(const End& from, End& to) {
  if (to.unsent.empty()) {
    std::array<char, 65536> buffer;
    const ssize_t count = recv(from.socket.get(), buffer.data(), buffer.size(), 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    to.unsent.assign(buffer.data(), count);
  }
  const ssize_t sent = send(to.socket.get(), to.unsent.data(), to.unsent.size(), MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN;
  to.unsent.erase(0, sent);
  return true;
}

void admit(const Descriptor& listener, const Address& target, std::vector<Passage>& passages) {
  Descriptor caller = accept_from(listener);
  // Out of descriptors, the listener stays readable.
  if (!caller) return std::this_thread::sleep_for(kWaitSlice);
  Descriptor callee = connect_to(target, Deadline(kTimeToConnect));
  if (!callee) return;
  // It also turns off the kernel's delay of short writes.
  for (const Descriptor* end : {&caller, &callee}) close_when_silent(*end, kLongestTimeout);
  passages.push_back({End{std::move(caller)}, End{std::move(callee)}});
}

void forward(const Descriptor& listener, const Address& target) {
  std::vector<Passage> passages;
  while (true) {
    std::vector<pollfd> watched = {{listener.get(), POLLIN}};
    for (const Passage& ends : passages) {
      for (const int side : {0, 1}) {
        const End& to = ends[1 - side];
        watched.push_back(to.unsent.empty() ? pollfd{ends[side].socket.get(), POLLIN}
                                            : pollfd{to.socket.get(), POLLOUT});
      }
    }
    poll(watched.data(), watched.size(), -1);
    if ((watched.front().revents & POLLHUP) != 0) return;
    for (Passage& ends : passages) {
      if (!pass_on(ends[0], ends[1]) || !pass_on(ends[1], ends[0])) ends = {};
    }
    std::erase_if(passages, [](const Passage& ends) { return !ends[0].socket; });
    if (watched.front().revents != 0) admit(listener, target, passages);
  }
}

}  // namespace

Forwarder::Forwarder(Descriptor listener, const Address& target)
    : listener_(std::make_shared<Descriptor>(std::move(listener))) {
  run_in_background([listener = listener_, target] { forward(*listener, target); });
}

Forwarder::~Forwarder() { shutdown(listener_->get(), SHUT_RDWR); }

}  // namespace dist_c10d
