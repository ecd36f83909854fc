shunter_layer(bench USES shunter_comm shunter_ops)
