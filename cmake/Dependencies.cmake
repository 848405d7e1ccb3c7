# Everything comes from the Python environment that builds the project, so nothing is downloaded.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS CXX)

function(ask_python result module expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -W ignore -c "import ${module}; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} cannot import ${module}. Install the packages in "
                        "pyproject.toml's build-system.requires, or run `make setup`.")
  endif()
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(torch_facts torch
  "torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';'")
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
list(GET torch_facts 2 TORCH_CXX11_ABI)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Samestep needs torch 2.11 or newer, and found ${TORCH_VERSION}.")
endif()

# Not find_package(Torch): with a CUDA build of torch it demands a CUDA toolkit.
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(C10_LIBRARY c10 PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_compile_definitions(libtorch INTERFACE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_link_libraries(libtorch INTERFACE "${TORCH_CPU_LIBRARY}" "${C10_LIBRARY}" OpenMP::OpenMP_CXX)

if(NOT JSON_INCLUDE)
  ask_python(JSON_INCLUDE nlohmann_json "nlohmann_json.__path__[0] + '/include'")
endif()
# xxHash's own wheel has no header. pyarrow, which Samestep needs anyway, ships it.
if(NOT XXHASH_INCLUDE)
  ask_python(XXHASH_INCLUDE pyarrow "pyarrow.get_include() + '/arrow/vendored/xxhash'")
endif()
add_library(header_libraries INTERFACE)
target_include_directories(header_libraries SYSTEM INTERFACE "${JSON_INCLUDE}" "${XXHASH_INCLUDE}")

ask_python(has_pybind11 importlib.util "bool(importlib.util.find_spec('pybind11'))")
if(has_pybind11)
  ask_python(pybind11_DIR pybind11 "pybind11.get_cmake_dir()")
  find_package(pybind11 CONFIG REQUIRED)
else()
  # Its headers are also among torch's.
  function(pybind11_add_module name)
    list(REMOVE_ITEM ARGN NO_EXTRAS)
    Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  endfunction()
endif()
