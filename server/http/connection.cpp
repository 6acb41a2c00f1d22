#include "http/connection.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace encoding_server {

constexpr size_t kBufferBytes = size_t{128} << 10;

Connection::Connection(int socket) : socket_(socket), buffer_(kBufferBytes) {
  const timeval timeout{kPatience.count(), 0};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));

  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  if (getpeername(socket, address, &length) == 0 &&
      getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
    remote_ip_ = host.data();
  }
}

bool Connection::wait_for_request(int stop_event) const {
  if (!unread_.empty()) return true;
  std::array<pollfd, 2> events{{{socket_, POLLIN, 0}, {stop_event, POLLIN, 0}}};
  constexpr auto kTimeout = static_cast<int>(std::chrono::milliseconds(kPatience).count());
  TEMP_FAILURE_RETRY(poll(events.data(), events.size(), kTimeout));
  return events[0].revents != 0;
}

bool Connection::has_client_left() const {
  pollfd event{socket_, POLLRDHUP, 0};
  return poll(&event, 1, 0) == 1;
}

bool Connection::flush() {
  const bool was_sent = send_all(unsent_);
  unsent_.clear();
  return was_sent;
}

void Connection::linger() {
  shutdown(socket_, SHUT_WR);
  set_deadline(kPatience);
  while (receive() > 0) {
  }
}

ssize_t Connection::read(char* bytes, size_t count) {
  if (allowance_ == 0) return -1;
  if (unread_.empty()) {
    if (!flush()) return -1;  // the client may be waiting for "100 Continue"
    if (const ssize_t received = receive(); received <= 0) return received;
  }
  const size_t taken = unread_.copy(bytes, std::min<uint64_t>(count, allowance_));
  unread_.remove_prefix(taken);
  allowance_ -= taken;
  return static_cast<ssize_t>(taken);
}

// A small response leaves in one packet with its headers, so the client wakes once.
ssize_t Connection::write(const char* bytes, size_t count) {
  const size_t early = count > 0 && unsent_.size() + count > kBufferBytes ? count - 1 : 0;
  if (early > 0 && !(flush() && send_all({bytes, early}))) return -1;
  unsent_.append(bytes + early, count - early);
  return static_cast<ssize_t>(count);
}

ssize_t Connection::receive() {
  if (is_late()) return -1;
  const ssize_t received = TEMP_FAILURE_RETRY(recv(socket_, buffer_.data(), buffer_.size(), 0));
  if (received < 0 && errno == EAGAIN) deadline_ = {};  // silence is as bad as lateness
  unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(received, 0))};
  return received;
}

bool Connection::send_all(std::string_view bytes) {
  while (!bytes.empty() && !is_late()) {
    const size_t count = std::min(bytes.size(), 8 * kBufferBytes);  // so that the clock is read
    const ssize_t sent = TEMP_FAILURE_RETRY(send(socket_, bytes.data(), count, MSG_NOSIGNAL));
    if (sent < 0) deadline_ = {};  // nothing may follow a gap
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return bytes.empty();
}

}  // namespace encoding_server
