#pragma once

#include <httplib.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace encoding_server {

inline constexpr std::chrono::seconds kPatience{5};  // with a silent client

// A client's socket, from which cpp-httplib parses. Its own stream makes two system calls for every
// 4 KB, has no deadline, limits no header, and cannot be closed after a refusal.
class Connection final : public httplib::Stream {
 public:
  explicit Connection(int socket);

  // False if the client stays silent, or if `stop_event` becomes readable first.
  [[nodiscard]] bool wait_for_request(int stop_event) const;

  // Reading fails once it has taken this many more bytes.
  void allow(uint64_t bytes) { allowance_ = bytes; }

  // Reading and writing fail after this time.
  void set_deadline(std::chrono::seconds from_now) { deadline_ = Clock::now() + from_now; }
  [[nodiscard]] bool is_late() const { return Clock::now() > deadline_; }

  [[nodiscard]] bool has_client_left() const;

  // write() holds back at least its last byte until this is called.
  bool flush();

  // Drops what the client still sends. Most read only afterwards, and would miss a refusal.
  void linger();

  ssize_t read(char* bytes, size_t count) override;
  ssize_t write(const char* bytes, size_t count) override;
  void get_remote_ip_and_port(std::string& ip, int& /*port*/) const override { ip = remote_ip_; }
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  [[nodiscard]] int socket() const override { return socket_; }
  [[nodiscard]] bool is_readable() const override { return true; }  // read() does the waiting
  [[nodiscard]] bool is_writable() const override { return true; }

 private:
  using Clock = std::chrono::steady_clock;

  ssize_t receive();
  bool send_all(std::string_view bytes);

  int socket_;
  std::string remote_ip_;
  std::vector<char> buffer_;
  std::string_view unread_;  // a part of the buffer
  std::string unsent_;
  uint64_t allowance_ = 0;
  Clock::time_point deadline_;
};

}  // namespace encoding_server
