#pragma once

#include <httplib.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#ifdef __clang__
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif

namespace encoding_server {

inline constexpr std::chrono::seconds kPatience{5};  // with a silent client

// A client's socket, from which cpp-httplib parses. Its own stream makes two system calls for every
// 4 KB, limits no header, and cannot be closed after a refusal.
class Connection final : public httplib::Stream {
 public:
  explicit Connection(int socket);
  ~Connection() override;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // False if the client stays silent, or if `stop_event` becomes readable first.
  [[nodiscard]] bool wait_for_request(int stop_event) const;

  // Reading fails once it has taken this many more bytes.
  void allow(uint64_t bytes) { allowance_ = bytes; }

  bool flush();

  // Drops what the client still sends. Most read only afterwards, and would miss a refusal.
  void linger();

  ssize_t read(char* bytes, size_t count) override;
  ssize_t write(const char* bytes, size_t count) override;
  void get_remote_ip_and_port(std::string& ip, int& port) const override;
  [[nodiscard]] int socket() const override { return socket_; }
  [[nodiscard]] bool is_readable() const override { return true; }  // read() does the waiting

  // Only some releases of cpp-httplib have each of these, so they cannot say `override`.
  // NOLINTBEGIN(modernize-use-override, readability-convert-member-functions-to-static)
  [[nodiscard]] bool is_writable() const { return true; }
  [[nodiscard]] bool wait_readable() const { return true; }
  [[nodiscard]] bool wait_writable() const { return true; }
  [[nodiscard]] time_t duration() const { return 0; }
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  // NOLINTEND(modernize-use-override, readability-convert-member-functions-to-static)

 private:
  ssize_t receive();
  [[nodiscard]] bool send_all(std::string_view bytes) const;

  int socket_;
  std::string remote_ip_;
  int remote_port_ = 0;
  std::vector<char> buffer_;
  std::string_view unread_;  // a part of the buffer
  std::string unsent_;
  uint64_t allowance_ = 0;
};

}  // namespace encoding_server
