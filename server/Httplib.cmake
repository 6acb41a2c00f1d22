# Defines httplib::httplib: the installation at httplib_ROOT if that is set, or else the system's.

if(httplib_ROOT OR DEFINED ENV{httplib_ROOT})
  find_package(httplib CONFIG REQUIRED)
elseif(Libtorch_CXX11_ABI)
  pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
  add_library(httplib::httplib ALIAS PkgConfig::httplib)
endif()

# The system's compiled copy takes the new std::string, so it is of no use with the old ABI.
if(NOT httplib_VERSION OR httplib_VERSION VERSION_LESS 0.11.4
   OR httplib_VERSION VERSION_GREATER_EQUAL 0.18)
  message(FATAL_ERROR " encoding-server needs cpp-httplib 0.11.4 to 0.17, with torch's libstdc++ "
                      "ABI. Install one as a header only, and set httplib_ROOT to it.")
endif()
