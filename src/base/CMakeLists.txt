shunter_layer(base)
