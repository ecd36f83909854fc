# Installs the libraries, builds the C++ examples against them alone, and runs them.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE output)
  set(output "${output}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/prefix)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${WORK}/build -G ${GENERATOR} --no-warn-unused-cli
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${WORK}/prefix -DCUDAToolkit_ROOT=${CUDA_ROOT})
run(${CMAKE_COMMAND} --build ${WORK}/build)

file(WRITE ${WORK}/model/config.json [[{
  "model_type": "llama", "vocab_size": 100, "hidden_size": 128, "intermediate_size": 128, "hidden_act": "silu",
  "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-6
}]])
run(${WORK}/build/generate ${WORK}/model dummy)
string(REGEX MATCHALL "token [0-9]+" tokens "${output}")
list(LENGTH tokens count)
if(NOT count EQUAL 16)
  message(FATAL_ERROR "expected 16 tokens, but the example printed:\n${output}")
endif()

run(${WORK}/build/transfer)
if(NOT output STREQUAL "pages now hold 20 0 0 30 0 10\n")
  message(FATAL_ERROR "the transfer example printed:\n${output}")
endif()

run(${WORK}/build/exchange)
if(NOT output STREQUAL "the tokens became 15 and 40\n")
  message(FATAL_ERROR "the exchange example printed:\n${output}")
endif()
