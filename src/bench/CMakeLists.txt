shunter_layer(bench
  SOURCES attention_case.cpp exchange/cases.cpp exchange/cluster.cpp exchange/proxy_case.cpp projection_cases.cpp
          rig.cpp
  USES shunter_comm shunter_ops)
shunter_layer(transfer_bench SOURCES transfer/bare_loop.cpp transfer/cases.cpp USES shunter_transfer)
