// Feeds mutated requests to protocol/, under AddressSanitizer and UBSan.
//   fuzz-requests COUNT SEED
// It prints the request that fails. For a sanitizer's report, that needs its abort_on_error=1.
#include <algorithm>
#include <cctype>
#include <csignal>
#include <exception>
#include <iomanip>
#include <iostream>
#include <set>
#include <stdexcept>

#include "fuzz/mutator.h"
#include "fuzz/oracle.h"

namespace encoding_server::fuzz {
namespace {

constexpr size_t kMostRequests = 2000;  // to mutate further

RawRequest& current_request() {
  static RawRequest request;
  return request;
}

void print_current_request() {
  std::cerr << "header: " << current_request().header() << "\nbody: " << std::hex;
  for (const unsigned char byte : current_request().body()) {
    if (std::isprint(byte) != 0) {
      std::cerr << byte;
    } else {
      std::cerr << "\\x" << std::setfill('0') << std::setw(2) << int{byte};
    }
  }
  std::cerr << '\n';
}

std::optional<std::string> attempt(const RawRequest& request) {
  current_request() = request;
  return refusal_of(request.body(), request.header());
}

// The words of a refusal, without the names and numbers that it quotes.
std::string kind_of(const std::string& reason) {
  std::string kind;
  bool is_quoted = false;
  for (const char letter : reason.substr(0, reason.find(':'))) {
    if (letter == '\'') is_quoted = !is_quoted;
    if (!is_quoted && letter >= 'a' && letter <= 'z') kind += letter;
  }
  return kind;
}

void fuzz(uint64_t count, uint64_t seed) {
  std::vector<RawRequest> requests = good_requests();
  for (const RawRequest& request : requests) {
    if (const auto reason = attempt(request)) throw std::logic_error("refused: " + *reason);
  }

  Mutator mutator(seed);
  std::set<std::string> kinds;
  uint64_t accepted = 0;
  for (uint64_t i = 0; i < count; ++i) {
    RawRequest mutant = mutator.mutant_of(requests);
    const auto reason = attempt(mutant);
    if (!reason) ++accepted;
    // Changes add up in the requests that still pass, and in those that reach a new check.
    const bool leads_further = !reason || kinds.insert(kind_of(*reason)).second;
    if (leads_further && requests.size() < kMostRequests) requests.push_back(std::move(mutant));
  }
  std::cout << accepted << " accepted, " << count - accepted << " refused in " << kinds.size()
            << " ways\n";
}

}  // namespace
}  // namespace encoding_server::fuzz

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: fuzz-requests COUNT SEED\n";
    return 2;
  }
  try {
    std::signal(SIGABRT, [](int /*signal*/) { encoding_server::fuzz::print_current_request(); });
    encoding_server::fuzz::fuzz(std::stoull(argv[1]), std::stoull(argv[2]));
    return 0;
  } catch (const std::exception& fault) {
    std::cerr << "fuzz-requests: " << fault.what() << '\n';
    encoding_server::fuzz::print_current_request();
    return 1;
  }
}
