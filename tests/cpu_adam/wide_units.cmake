# Code compiled for AVX must be reachable through its table of loops alone. A weak copy of an inline
# function, or a static initialiser, would run on processors that lack the instructions.
cmake_minimum_required(VERSION 3.25)

foreach(set Avx2 Avx512)
  string(TOLOWER ${set} unit)
  set(object ${OBJECTS})
  list(FILTER object INCLUDE REGEX "/${unit}\\.cpp\\.o$")
  if(NOT object)
    message(FATAL_ERROR "${unit}.cpp is not among ${OBJECTS}")
  endif()
  execute_process(COMMAND ${NM} --defined-only ${object}
    OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  if(NOT output MATCHES "k${set}Loops")
    message(FATAL_ERROR "${object} does not define k${set}Loops")
  endif()
  string(REPLACE "\n" ";" symbols "${output}")
  list(FILTER symbols INCLUDE REGEX " [A-Ziuvw] |_GLOBAL__sub_I")
  # The others are data: a pointer that unwinding tables share, and a flag of ASan's.
  list(FILTER symbols EXCLUDE
    REGEX "k${set}LoopsE$|DW\\.ref\\.__gxx_personality_v0$| C ___asan_globals_registered$")
  if(symbols)
    list(JOIN symbols "\n" lines)
    message(FATAL_ERROR "${object} leaks:\n${lines}")
  endif()
endforeach()
