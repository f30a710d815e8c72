# The flags of every target in this project. None of them reaches a consumer.
function(rowgrad_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_17)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF)
  # The bits depend on the first two, so they come after a parent project's flags.
  set(flags -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow)
  if(ROWGRAD_WERROR)
    list(APPEND flags -Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()
