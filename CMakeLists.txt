cmake_minimum_required(VERSION 3.21)
project(mbuild LANGUAGES CXX)

option(MBUILD_DEVELOPMENT "Fail on warnings, and add the tests' emulated and example kernels" OFF)
option(MBUILD_CXX_TESTS "Build the C++ tests, instead of the Python module" OFF)
option(MBUILD_SANITIZE "Build the C++ tests under sanitizers" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # The kernels say which loops to unroll, so -O3 would only double the time of a build.
  string(REPLACE "-O3" "-O2 -fvect-cost-model=dynamic" CMAKE_CXX_FLAGS_RELEASE
    "${CMAKE_CXX_FLAGS_RELEASE}")
endif()

find_package(Threads REQUIRED)

add_library(kernels STATIC
  plugins/csrc/dispatch.cpp
  plugins/csrc/operands.cpp
  plugins/csrc/thread_pool.cpp
  plugins/csrc/isa/portable.cpp)
target_include_directories(kernels PUBLIC plugins/csrc)
target_link_libraries(kernels PUBLIC Threads::Threads)
# Batch invariance needs every multiply-add to round the same way wherever it is inlined.
target_compile_options(kernels PUBLIC -Wall -Wextra -ffp-contract=off -fno-math-errno)
if(MBUILD_DEVELOPMENT)
  target_compile_options(kernels PUBLIC -Werror)
  target_compile_definitions(kernels PRIVATE MBUILD_DEVELOPMENT)
  set_source_files_properties(plugins/csrc/isa/portable.cpp PROPERTIES
    COMPILE_DEFINITIONS MBUILD_EXAMPLES INCLUDE_DIRECTORIES ${CMAKE_SOURCE_DIR}/tests)
endif()

function(add_instruction_set source)
  target_sources(kernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # The sanitizers run `portable` and `amx_emulated`, which together use every file in ops/.
  if(NOT MBUILD_SANITIZE)
    add_instruction_set(plugins/csrc/isa/avx2.cpp ${avx2})
    add_instruction_set(plugins/csrc/isa/avx512.cpp ${avx512})
    add_instruction_set(plugins/csrc/isa/avx2_vnni.cpp ${avx2} -mavxvnni)
    add_instruction_set(plugins/csrc/isa/avx512_vnni.cpp ${avx512} -mavx512vnni)
    add_instruction_set(plugins/csrc/isa/avx512_bf16.cpp ${avx512} -mavx512vbmi -mavx512bf16)
    add_instruction_set(plugins/csrc/isa/amx.cpp ${avx512} -mavx512vbmi -mavx512bf16 -mavx512vnni)
  endif()
  if(MBUILD_DEVELOPMENT OR MBUILD_SANITIZE)
    add_instruction_set(tests/csrc/emulated/instructions.cpp ${avx2} -Wno-psabi -O2)
  endif()
  if(MBUILD_SANITIZE)
    add_instruction_set(tests/csrc/emulated/amx.cpp ${avx2} -Wno-psabi)
  elseif(MBUILD_DEVELOPMENT)
    foreach(name amx avx512_bf16 avx512 avx2_vnni)
      add_instruction_set(tests/csrc/emulated/${name}.cpp ${avx2} -Wno-psabi -Og -DMBUILD_QUICK_BUILD)
    endforeach()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND NOT MBUILD_SANITIZE)
  # Scheduling before it allocates registers makes GCC spill a tile's sums.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(plugins/csrc/isa/neon.cpp ${neon})
  add_instruction_set(plugins/csrc/isa/neon_dotprod.cpp ${neon} -march=armv8.2-a+dotprod)
  add_instruction_set(plugins/csrc/isa/neon_bf16.cpp ${neon} -march=armv8.2-a+dotprod+bf16)
endif()

add_library(runtime STATIC
  runtime/csrc/cpu_executor.cpp
  runtime/csrc/page_pool.cpp
  runtime/csrc/page_tables.cpp
  runtime/csrc/prefix_cache.cpp
  runtime/csrc/sampler.cpp
  runtime/csrc/scheduler.cpp
  runtime/csrc/scheduler_policy.cpp)
target_link_libraries(runtime PUBLIC kernels)
set_target_properties(runtime PROPERTIES UNITY_BUILD ON) # most of a build is reading headers

if(MBUILD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(kernels PUBLIC -g1 -D_GLIBCXX_ASSERTIONS ${sanitizers})
  target_compile_definitions(kernels PRIVATE MBUILD_SANITIZE)
  target_link_options(kernels PUBLIC ${sanitizers})
  add_executable(engine_test tests/csrc/engine_test.cpp)
  target_include_directories(engine_test PRIVATE runtime/csrc)
  target_link_libraries(engine_test PRIVATE runtime)

  add_executable(thread_pool_test tests/csrc/thread_pool_test.cpp plugins/csrc/thread_pool.cpp)
  target_include_directories(thread_pool_test PRIVATE plugins/csrc)
  target_compile_options(thread_pool_test PRIVATE -g1 -fsanitize=thread)
  target_link_options(thread_pool_test PRIVATE -fsanitize=thread)
endif()

if(MBUILD_CXX_TESTS)
  # Without a build type, the aim is the shortest time to build and run the tests.
  if(NOT CMAKE_BUILD_TYPE)
    target_compile_definitions(kernels PRIVATE MBUILD_QUICK_BUILD)
  endif()
  target_compile_options(kernels PUBLIC -Werror)
  add_executable(kernel_test tests/csrc/kernel_test.cpp)
  target_include_directories(kernel_test PRIVATE tests/csrc)
  target_link_libraries(kernel_test PRIVATE kernels)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NOSTRIP NB_SUPPRESS_WARNINGS runtime/csrc/bindings.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE runtime)
install(TARGETS _core LIBRARY DESTINATION mbuild_runtime)
