shunter_layer(model
  SOURCES
    decoder.cpp group_peers.cpp model.cpp model_files.cpp next_tokens.cpp shard.cpp stack.cpp
    families/deepseek_v3.cpp families/families.cpp families/granitemoe.cpp families/llama.cpp families/qwen3.cpp
    families/qwen3_5.cpp families/qwen3_moe.cpp
    layers/attention.cpp layers/delta_attention.cpp layers/latent_attention.cpp layers/mlp.cpp layers/moe.cpp
    layers/step.cpp
    weights/module.cpp weights/quantizer.cpp weights/random_weights.cpp weights/scale_tiler.cpp
    weights/stored_weights.cpp weights/uploader.cpp weights/weight_plan.cpp
  USES shunter_checkpoint shunter_comm shunter_ops)
