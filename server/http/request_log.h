#pragma once

#include <httplib.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <string>

namespace encoding_server {

// Writes one line to stderr, in one call so that threads do not mix theirs.
inline void log_request(const httplib::Request& request, int status,
                        std::chrono::duration<double, std::milli> duration,
                        const std::string& error) {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%FT%TZ", gmtime_r(&now, &utc));

  // A client must not be able to start a line, or to steer a terminal.
  const auto printable = [](std::string text) {
    std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, ' ');
    return text.empty() ? "-" : text;
  };
  std::fprintf(stderr, "%s %s %s %s %d %.3fms %s\n", time.data(),
               printable(request.remote_addr).c_str(), printable(request.method).c_str(),
               printable(request.target).c_str(), status, duration.count(),
               printable(error).c_str());
}

}  // namespace encoding_server
