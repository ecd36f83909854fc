"""The names and shapes of the tensors that a flat config implies."""

BARE_NAMES = ("bias", "A_log", ".experts.gate_up_proj", ".experts.down_proj")  # These end in no ".weight".


def is_qwen3_5(config):
    return config["model_type"].startswith("qwen3_5")


def tensor_shapes(config, fused_experts=False):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = layer_shapes(config, index, is_linear(config, index), fused_experts)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def is_linear(config, index):
    if config.get("layer_types"):
        return config["layer_types"][index] == "linear_attention"
    return (index + 1) % config.get("full_attention_interval", 1) > 0


def layer_shapes(config, index, linear=False, fused_experts=False):
    hidden = config["hidden_size"]
    shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    if linear:
        shapes |= {f"linear_attn.{name}": shape for name, shape in linear_attention_shapes(config).items()}
    else:
        attention = latent_shapes(config) if "kv_lora_rank" in config else attention_shapes(config)
        shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    if has_indexer(config, index):
        shapes |= {f"self_attn.indexer.{name}": shape for name, shape in indexer_shapes(config).items()}
    shapes |= feed_forward_shapes(config, index, fused_experts)
    return {name if name.endswith(BARE_NAMES) else name + ".weight": shape for name, shape in shapes.items()}


def linear_attention_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "in_proj_qkv": (convolved, hidden),
        "in_proj_z": (values, hidden),
        "in_proj_a": (heads, hidden),
        "in_proj_b": (heads, hidden),
        "conv1d": (convolved, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm": (config["linear_value_head_dim"],),
        "out_proj": (hidden, values),
    }


def attention_shapes(config):
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "q_proj": (2 * queries if is_qwen3_5(config) else queries, hidden),  # With a gate for each.
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    if config["model_type"].startswith("qwen3"):
        shapes |= {"q_norm": (head_dim,), "k_norm": (head_dim,)}
    return shapes


def latent_shapes(config):
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    queries, query_rank = heads * (plain + rotated), config["q_lora_rank"]
    shapes = {
        "kv_a_proj_with_mqa": (rank + rotated, hidden),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + value), rank),
        "o_proj": (hidden, heads * value),
    }
    if query_rank is None:
        return shapes | {"q_proj": (queries, hidden)}
    return shapes | {
        "q_a_proj": (query_rank, hidden),
        "q_a_layernorm": (query_rank,),
        "q_b_proj": (queries, query_rank),
    }


def has_indexer(config, index):
    if "index_topk" not in config or index >= config["num_hidden_layers"]:
        return "index_topk" in config
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        return kinds[index] in ("full", "F")
    return max(index + 1 - config.get("index_skip_topk_offset", 2), 0) % config.get("index_topk_freq", 1) == 0


def indexer_shapes(config):
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return {
        "wq_b": (heads * width, config["q_lora_rank"]),
        "wk": (width, hidden),
        "k_norm": (width,),
        "k_norm.bias": (width,),
        "weights_proj": (heads, hidden),
    }


def feed_forward_shapes(config, layer, fused_experts):
    hidden, inner = config["hidden_size"], config.get("intermediate_size")

    def mlp(prefix, width):
        inward = (width, hidden)
        return {
            f"{prefix}.gate_proj": inward,
            f"{prefix}.up_proj": inward,
            f"{prefix}.down_proj": inward[::-1],
        }

    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        return {
            "block_sparse_moe.router.layer": (experts, hidden),
            "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear": (experts, hidden, inner),
        }
    experts = config.get("num_experts") or config.get("n_routed_experts")
    if not experts or layer in config.get("mlp_only_layers", []):
        return mlp("mlp", inner)
    if (layer + 1) % config.get("decoder_sparse_step", 1) or layer < config.get("first_k_dense_replace", 0):
        return mlp("mlp", inner)
    if config.get("mlp_layer_types", [])[layer : layer + 1] == ["dense"]:
        return mlp("mlp", inner)
    shapes = {"mlp.gate": (experts, hidden)}
    if "n_routed_experts" in config:
        shapes |= {"mlp.gate.e_score_correction_bias": (experts,)}
        shapes |= mlp("mlp.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"])
    if "shared_expert_intermediate_size" in config:
        shapes |= {"mlp.shared_expert_gate": (1, hidden)}
        shapes |= mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
    width = config["moe_intermediate_size"]
    if fused_experts:
        return shapes | {
            "mlp.experts.gate_up_proj": (experts, 2 * width, hidden),
            "mlp.experts.down_proj": (experts, hidden, width),
        }
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", width)
    return shapes
