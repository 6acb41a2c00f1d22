# Defines httplib::httplib. Upstream installs a CMake package; Debian has only a pkg-config file.

find_package(httplib CONFIG QUIET)
if(httplib_FOUND)
  return()
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(Httplib REQUIRED IMPORTED_TARGET cpp-httplib)
add_library(httplib::httplib ALIAS PkgConfig::Httplib)

# Its functions take std::string, so a compiled copy is of no use with the other ABI.
if(NOT Libtorch_CXX11_ABI)
  message(FATAL_ERROR
    " encoding-server: torch ${Libtorch_VERSION} has the old libstdc++ ABI, and the system's "
    "cpp-httplib the new one. Install cpp-httplib as a header only, and set httplib_ROOT to it.")
endif()
