shunter_layer(base SOURCES numbers.cpp tensor.cpp)
