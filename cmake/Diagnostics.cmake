# A build that cannot work ends here, with one line that says what to do.

function(encoding_ops_stop)
  set(reason "")
  math(EXPR last "${ARGC} - 1")
  foreach(index RANGE ${last})
    string(APPEND reason "${ARGV${index}}")  # ARGV would lose the semicolons
  endforeach()
  message(FATAL_ERROR " encoding-ops: ${reason}")  # CMake does not wrap an indented line
endfunction()

# The sentence in a compiler's output that says what went wrong first.
function(encoding_ops_first_error result output)
  if(NOT output MATCHES "(error|fatal) *: *(#error[- ]*)?([^\n]*)")
    string(REGEX MATCH "()()([^\n]+)" _ "${output}")
  endif()
  string(REGEX REPLACE "[.!]( .*)?$" "" sentence "${CMAKE_MATCH_3}")
  set(${result} "${sentence}" PARENT_SCOPE)
endfunction()
