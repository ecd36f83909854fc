# No test machine can run the multicast kernels, so this checks that their instructions are in the PTX.
execute_process(
  COMMAND ${NVCC} -std=c++20 -arch=compute_90a --expt-relaxed-constexpr -I${ROOT}/include -I${ROOT}/src -ptx
          ${ROOT}/src/comm/all_reduce/cuda/kernels.cu -o ${OUT}
  COMMAND_ERROR_IS_FATAL ANY)
file(READ ${OUT} ptx)
foreach(instruction IN ITEMS "multimem.ld_reduce" "multimem.st" "fence.proxy.alias")
  string(FIND "${ptx}" ${instruction} place)
  if(place EQUAL -1)
    message(FATAL_ERROR "${OUT} has no ${instruction}")
  endif()
endforeach()
