shunter_layer(bench SOURCES attention_case.cpp projection_cases.cpp rig.cpp USES shunter_ops)
