#include "http/connection.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace encoding_server {
namespace {

constexpr size_t kBufferBytes = size_t{128} << 10;

template <typename SystemCall>
auto uninterrupted(SystemCall call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

Connection::Connection(int socket) : socket_(socket), buffer_(kBufferBytes) {
  const timeval timeout{kPatience.count(), 0};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));

  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getpeername(socket, address, &length) == 0 &&
      getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) == 0) {
    remote_ip_ = host.data();
    remote_port_ = std::stoi(port.data());
  }
}

Connection::~Connection() { close(socket_); }

bool Connection::wait_for_request(int stop_event) const {
  if (!unread_.empty()) return true;
  std::array<pollfd, 2> events{{{socket_, POLLIN, 0}, {stop_event, POLLIN, 0}}};
  constexpr auto kTimeout = static_cast<int>(std::chrono::milliseconds(kPatience).count());
  uninterrupted([&] { return poll(events.data(), events.size(), kTimeout); });
  return events[0].revents != 0;
}

bool Connection::flush() {
  const bool was_sent = send_all(unsent_);
  unsent_.clear();
  return was_sent;
}

void Connection::linger() {
  shutdown(socket_, SHUT_WR);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (receive() > 0 && std::chrono::steady_clock::now() < deadline) {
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
  if (unsent_.size() + count <= kBufferBytes) {
    unsent_.append(bytes, count);
  } else if (!flush() || !send_all({bytes, count})) {
    return -1;
  }
  return static_cast<ssize_t>(count);
}

void Connection::get_remote_ip_and_port(std::string& ip, int& port) const {
  ip = remote_ip_;
  port = remote_port_;
}

ssize_t Connection::receive() {
  const ssize_t received =
      uninterrupted([&] { return recv(socket_, buffer_.data(), buffer_.size(), 0); });
  unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(received, 0))};
  return received;
}

bool Connection::send_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent =
        uninterrupted([&] { return send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); });
    if (sent < 0) return false;
    bytes.remove_prefix(sent);
  }
  return true;
}

}  // namespace encoding_server
